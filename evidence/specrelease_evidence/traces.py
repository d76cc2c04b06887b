"""Arrival times from a trace in CSV or JSON Lines. Its other columns are not read."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from specrelease_evidence.records import (
    BETWEEN_VALUES,
    Note,
    UnreadableData,
    json_records,
    read_text,
    wrapper_in,
)
from specrelease_evidence.times import PlacedTime, TimeFormat, seconds_of

_UNITS = {
    word: unit
    for unit, words in {
        TimeFormat.SECONDS: "s sec secs second seconds",
        TimeFormat.MILLISECONDS: "ms msec millis milliseconds",
        TimeFormat.MICROSECONDS: "us \u00b5s \u03bcs usec micros microseconds",
        TimeFormat.NANOSECONDS: "ns nsec nano nanos nanoseconds",
        TimeFormat.MINUTES: "min mins minutes",
        TimeFormat.HOURS: "h hours",
        TimeFormat.DAYS: "days",
    }.items()
    for word in words.split()
}
_TIME_NAMES = (
    *("arrivaltime", "arrivaltimestamp", "arrivedat", "arrival", "timestamp", "ts", "datetime"),
    *("starttime", "createdat", "created", "time", "date", "t"),
)
_TIME_NAME = re.compile(f"({'|'.join(_TIME_NAMES)})({'|'.join(_UNITS)}|utc)?")
_WRAPPERS = ("data", "requests", "arrivals", "trace", "items", "records", "rows")
_COMMENT = re.compile(r"#+(\s|$)|```")
_SUMMARY = re.compile(r"((grand )?totals?|sum|average|mean):?", re.IGNORECASE)
_NO_UNIT = re.compile(r"[-\u2013\u2014]?|utc|iso|(date)?(time)?|[ymdhs]+([-/:. ][ymdhs]+)+")
_HEADER_LINES = 50
_log = logging.getLogger(__name__)


class _Columns(NamedTuple):
    places: tuple[int, ...]
    """Of the time, after that of its date if that has a column of its own."""
    unit: TimeFormat | None
    remark: str = ""


class _Arrival(NamedTuple):
    text: str
    columns: _Columns | None


def read_trace(
    path: Path, column: str | None = None, *formats: TimeFormat, note: Note = _log.warning
) -> tuple[float, ...]:
    """Seconds from the first arrival, in order."""
    times = sorted(round(time, 6) for time in _seconds(path, column, formats, note))
    if len(times) < 2:
        raise UnreadableData("it holds fewer than two arrivals")
    if not times[-1]:
        raise UnreadableData("all its times are equal; save them with every digit")
    return tuple(times)


def _seconds(
    path: Path, wanted: str | None, formats: Sequence[TimeFormat], note: Note
) -> Sequence[float]:
    text = read_text(path, errors="replace")  # A damaged time is refused, and the rest is unread.
    start = gap.end() if (gap := BETWEEN_VALUES.match(text)) else 0
    if text.startswith(("[", "{"), start):
        cells, columns = _json_cells(text, wanted)
        marks = "."
    else:
        cells, columns, delimiter = _csv_cells(text, wanted, note)
        marks = ".," if delimiter == ";" else "."
    if columns.remark:
        note(columns.remark)
    return seconds_of(_filled(cells, note), formats, columns.unit, marks)


def _filled(cells: Iterable[PlacedTime], note: Note) -> Iterator[PlacedTime]:
    """Many empty cells may be merged ones, and leaving those out would thin the traffic."""
    first, empty, count = "", 0, 0
    for place, text in cells:
        count += 1
        if text:
            yield place, text
        else:
            first, empty = first or place, empty + 1
    if empty > max(1, count // 100):
        advice = "fill them in, or name another column with --trace-column"
        raise UnreadableData(f"{first}: {empty} of {count} rows have no time; {advice}")
    if empty:
        note(f"{first} has no time, and is left out" + f", as are {empty - 1} more" * (empty > 1))


@lru_cache(maxsize=256)
def _time_columns(names: tuple[str, ...], wanted: str | None) -> _Columns | None:
    plain = [_plain(name) for name in names]
    if wanted:
        if _plain(wanted) not in plain:
            return None
        at = names.index(wanted) if wanted in names else plain.index(_plain(wanted))
        words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", names[at]).lower())
        unit = _UNITS.get(words[-1]) if words else None
        found = [(0, at, unit)]
    else:
        found = sorted(
            (_TIME_NAMES.index(match[1]), at, _UNITS.get(match[2]))
            for at, name in enumerate(plain)
            if (match := _TIME_NAME.fullmatch(name))
        )
    if not found:
        return None
    _, at, unit = found[0]
    has_date = re.fullmatch("time(utc)?", plain[at]) and "date" in plain and not wanted
    places = (plain.index("date"), at) if has_date else (at,)
    others = [plain[it] for _, it, _ in found if it not in places]
    remark = f"times are read from {plain[at]}, not {' or '.join(others)}; see --trace-column"
    return _Columns(places, unit, remark if others else "")


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _no_column(wanted: str | None) -> str:
    if wanted:
        return f"no column is named {wanted}"
    return "no column is named timestamp, time or arrival; name it with --trace-column"


def _json_cells(text: str, wanted: str | None) -> tuple[Iterable[PlacedTime], _Columns]:
    def arrivals() -> Iterator[tuple[str, _Arrival]]:
        keep = partial(_arrival_or_wrapper, wanted)
        for place, record in json_records(text, _WRAPPERS, lambda _: None, keep):
            if isinstance(record, dict):
                record = _arrival(wanted, record)
            elif not isinstance(record, _Arrival):
                record = _Arrival(_written(record), _Columns((), None))
            yield place, record

    def cells(
        every: Iterable[tuple[str, _Arrival]], unit: TimeFormat | None
    ) -> Iterator[PlacedTime]:
        for place, (written, columns) in every:
            if columns and columns.unit != unit:
                raise UnreadableData(f"{place}: its time's unit differs; give --trace-column")
            yield place, written

    rest = arrivals()
    if (first := next(rest, None)) is None:
        return (), _Columns((), None)
    if (columns := first[1].columns) is None:
        raise UnreadableData(f"{first[0]}: {_no_column(wanted)}")
    return cells(chain([first], rest), columns.unit), columns


def _arrival_or_wrapper(wanted: str | None, record: dict[str, Any]) -> Any:
    return record if wrapper_in(record, _WRAPPERS) else _arrival(wanted, record)


def _arrival(wanted: str | None, record: dict[str, Any]) -> _Arrival:
    if (columns := _time_columns(tuple(record), wanted)) is None:
        return _Arrival("", None)
    if not columns.unit and "hash_ids" in record:  # Mooncake's traces.
        columns = columns._replace(unit=TimeFormat.MILLISECONDS)
    values = list(record.values())
    return _Arrival(" ".join(_written(values[at]) for at in columns.places).strip(), columns)


def _written(value: Any) -> str:
    return "" if value is None else " ".join(str(value).split())


def _csv_cells(
    text: str, wanted: str | None, note: Note
) -> tuple[Iterable[PlacedTime], _Columns, str]:
    delimiter, header_line, header, columns = _layout(text, wanted)

    def time_in(row: list[str]) -> str:
        value = " ".join(row[at] for at in columns.places if at < len(row))
        return " ".join(value.strip("\ufeff\x1a'=\" ").split())

    def cells(rows: Iterable[tuple[int, list[str]]]) -> Iterator[PlacedTime]:
        heading = time_in(header)
        # A row is a summary only if its label is used once, and no arrival follows it.
        held: list[PlacedTime] = []
        labels: set[str] = set()
        for line, row in rows:
            if (value := time_in(row)) == heading and header_line:
                continue
            if any(map(str.strip, row[len(header) :])):
                advice = f"put quotes around a value that holds {delimiter!r}"
                raise UnreadableData(f"line {line} has more cells than the header; {advice}")
            held.append((f"line {line}", value))
            label = next(filter(None, map(str.strip, row)), "")
            if _SUMMARY.fullmatch(label) and label not in labels:
                labels.add(label)
            else:
                yield from held
                held.clear()
        if held:
            note(f"from {held[0][0]} on it holds totals, which are left out")

    rows = _rows(text, delimiter, header_line)
    first = list(islice(rows, 1))
    if first and not re.search(r"\d", "".join(first[0][1])):
        label = time_in(first[0][1]).strip("()[]").lower()
        if label in _UNITS or _NO_UNIT.fullmatch(label):
            first, columns = [], columns._replace(unit=_UNITS.get(label, columns.unit))
    return cells(chain(first, rows)), columns, delimiter


def _lines(text: str) -> Iterator[str]:
    return (line[0] for line in re.finditer(r".*\n|.+", text))


def _rows(text: str, delimiter: str, skipped: int) -> Iterator[tuple[int, list[str]]]:
    """Those that hold data, each with the line on which it starts."""
    # Strictly, or a quote that is never closed would swallow every row after it.
    lines = islice(_lines(text), skipped, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        for row in reader:
            if "".join(row).strip(" \t\x1a") and not _COMMENT.match(row[0]):
                yield line, row
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UnreadableData(f"line {line} is not CSV: {error}; check its quotes") from None


def _layout(text: str, wanted: str | None) -> tuple[str, int, list[str], _Columns]:
    """The delimiter, the header's line and names, and the time's columns. Titles may come first."""
    lines = [line[: csv.field_size_limit()] for line in islice(_lines(text), _HEADER_LINES)]
    layouts = []
    for number, line in enumerate(lines, start=1):
        for delimiter in "\t;|,":
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            # "Date: 1 May" above a table is not its header, which has no figures in it.
            rank = (not re.search(r"\b\d", line), sum(map(bool, names)), -number)
            if columns := _time_columns(tuple(names), wanted):
                layouts.append((rank, (delimiter, number, names, columns)))
    if layouts:
        return max(layouts, key=lambda it: it[0])[1]
    first = next((it for it in map(str.strip, lines) if it and not _COMMENT.match(it)), "0")
    if not wanted and re.fullmatch(r'"?\d[-\d:.+TZeE /]*"?', first):
        return "\t", 0, [""], _Columns((0,), None)
    raise UnreadableData(_no_column(wanted))
