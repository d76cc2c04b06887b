"""Arrival times from a trace in CSV or JSON Lines. Its other columns are not read."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from enum import StrEnum
from itertools import islice
from pathlib import Path
from typing import Any

from dateutil import parser, tz

from specrelease_evidence.records import UnreadableData, json_records, read_text

Cell = tuple[str, str]
"""A place in the file, and the time as it is written there."""


class TimeFormat(StrEnum):
    SECONDS = "s"
    MILLISECONDS = "ms"
    MICROSECONDS = "us"
    NANOSECONDS = "ns"
    DAYS = "days"
    DAY_FIRST = "day-first"
    MONTH_FIRST = "month-first"


_SECONDS_IN = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "days": 86400.0}
_UNIT_NAMES = {"sec": "s", "secs": "s", "seconds": "s", "millis": "ms", "milliseconds": "ms"}
_TIME_NAMES = (
    *("arrivaltime", "arrivaltimestamp", "arrivedat", "arrival", "timestamp", "ts", "datetime"),
    *("starttime", "createdat", "created", "time", "offset", "date", "t"),
)
_TIME_NAME = re.compile(f"({'|'.join(_TIME_NAMES)})({'|'.join([*_SECONDS_IN, *_UNIT_NAMES])}|utc)?")
_WRAPPERS = ("data", "requests", "arrivals", "trace", "items", "records", "rows")
_NUMBER = re.compile(r"[-+]?\d*\.?\d+(e[-+]?\d{1,2})?", re.IGNORECASE)
_GROUPED = re.compile(r"[1-9]\d{0,2},\d{3}")
_TIME_OF_DAY = re.compile(r"\d:\d\d:\d\d")
_COMMENT = re.compile(r"#(?![A-Z/0#]+[!?]?$)")  # But not a spreadsheet's #N/A or #REF!.
_HEADER_LINES = 50


def read_trace(
    path: Path, column: str | None = None, time_format: TimeFormat | None = None
) -> tuple[float, ...]:
    """Seconds from the first arrival, in order."""
    text = read_text(path, legacy_encoding="cp1252")
    is_json = re.match(r"(?:\s+|(?:#|//).*)*+[\[{]", text)
    cells, unit = _json_cells(text, column) if is_json else _csv_cells(text, column)
    if len(cells) < 2:
        raise UnreadableData("it holds fewer than two arrivals")
    if _TIME_OF_DAY.search(cells[0][1]):
        times = _from_dates(cells, time_format)
    else:
        times = _from_numbers(cells, time_format if time_format in _SECONDS_IN else unit)
    start = min(times)
    if start == max(times):
        raise UnreadableData("all its times are equal; save them with every digit")
    return tuple(sorted(round(time - start, 6) for time in times))


def _time_column(names: Sequence[str], wanted: str | None) -> tuple[list[int], str | None]:
    """Where the time is, and the unit that its name gives. A date may have a column of its own."""
    plain = [_plain(name) for name in names]
    if wanted:
        unit = re.search(r"[_( ](ms|us|ns)\)?$", wanted)
        return [at for at, it in enumerate(plain) if it == _plain(wanted)][:1], unit and unit[1]
    found = [
        (_TIME_NAMES.index(match[1]), at, match[1], match[2])
        for at, name in enumerate(plain)
        if (match := _TIME_NAME.fullmatch(name))
    ]
    if not found:
        return [], None
    _, place, name, suffix = min(found)
    places = [plain.index("date"), place] if name == "time" and "date" in plain else [place]
    return places, _UNIT_NAMES.get(suffix, suffix if suffix in _SECONDS_IN else None)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _no_column(wanted: str | None) -> str:
    if wanted:
        return f"no column is named {wanted}"
    return "no column is named timestamp, time or arrival; name it with --trace-column"


def _json_cells(text: str, wanted: str | None) -> tuple[list[Cell], str | None]:
    cells: list[Cell] = []
    unit = None
    known: dict[tuple[str, ...], tuple[list[int], str | None]] = {}
    for place, record in json_records(text, _WRAPPERS):
        values: list[Any] = [record]
        if isinstance(record, dict):
            names = tuple(record)
            places, unit = known.get(names) or known.setdefault(names, _time_column(names, wanted))
            if not places:
                raise UnreadableData(f"{place}: {_no_column(wanted)}")
            values = [record[names[at]] for at in places]
            unit = unit or ("ms" if "hash_ids" in record else None)  # Mooncake's traces.
        cells.append((place, " ".join(map(str, values)).strip()))
    return cells, unit


def _csv_cells(text: str, wanted: str | None) -> tuple[list[Cell], str | None]:
    try:
        delimiter, header_line, places, unit = _layout(text, wanted)
        rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        header = None
        cells = []
        for row in rows:
            value = " ".join(row[at] for at in places if at < len(row))
            value = " ".join(value.strip("\ufeff\x1a'=\" ").split())
            is_data = "".join(row).strip(" \t\x1a") and not _COMMENT.match(row[0])
            if rows.line_num == header_line:
                header = value
            elif rows.line_num > header_line and is_data and value != header:
                cells.append((f"line {rows.line_num}", value))
    except csv.Error as error:
        raise UnreadableData(f"it is not CSV: {error}") from None
    return cells, unit


def _layout(text: str, wanted: str | None) -> tuple[str, int, list[int], str | None]:
    """The delimiter, the header's line, the time's columns and its unit. Titles may come first."""
    lines = list(islice(io.StringIO(text), _HEADER_LINES))
    layouts = []
    for number, line in enumerate(lines, start=1):
        for delimiter in ";\t|,":
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            places, unit = _time_column(names, wanted)
            # "Date: 1 May" above a table is not its header, which has no figures in it.
            rank = (not re.search(r"\b\d", line), sum(map(bool, names)), -number)
            if places:
                layouts.append((rank, (delimiter, number, places, unit)))
    if layouts:
        return max(layouts, key=lambda it: it[0])[1]
    first = next(filter(None, map(str.strip, lines)), "0").strip('"')
    if not wanted and (_NUMBER.fullmatch(first) or re.fullmatch(r"[-\d:.+TZ /]+", first)):
        return "\t", 0, [0], None
    raise UnreadableData(_no_column(wanted))


def _from_numbers(cells: list[Cell], unit: str | None) -> list[float]:
    texts = [re.sub(r"[\s'\u2019]", "", text) for _, text in cells]
    commas = [(cell, text) for cell, text in zip(cells, texts, strict=True) if "," in text]
    grouping = any(text.count(",") > 1 or "." in text[text.index(",") :] for _, text in commas)
    if commas and not grouping and all(_GROUPED.fullmatch(text) for _, text in commas):
        raise _fault(commas[0][0], "has a comma that may mark thousands or decimals; use a point")
    if grouping:
        texts = [text.replace(",", "") for text in texts]
    elif commas or any(text.count(".") > 1 for text in texts):
        texts = [text.replace(".", "").replace(",", ".") for text in texts]
    for cell, text in zip(cells, texts, strict=True):
        if len(text) > 40 or not _NUMBER.fullmatch(text):
            raise _fault(cell, "is neither a number nor a time with hours, minutes and seconds")
    numbers = [float(text) for text in texts]
    least = min(numbers)
    if unit is None and 36_526 < least < 73_050 and max(numbers) - least < 32:
        raise _fault(cells[0], "may be a spreadsheet's date; give --trace-format days or s")
    # Times since 1970 show their unit by their size.
    by_size = "ns" if least > 1e17 else "us" if least > 1e14 else "ms" if least > 1e11 else "s"
    return [(number - least) * _SECONDS_IN[unit or by_size] for number in numbers]


def _from_dates(cells: list[Cell], time_format: TimeFormat | None) -> list[float]:
    orders = {TimeFormat.DAY_FIRST: [True], TimeFormat.MONTH_FIRST: [False], None: [False, True]}
    readings, faults = [], []
    for day_first in orders.get(time_format, orders[None]):
        try:
            readings.append(_seconds(cells, day_first))
        except UnreadableData as fault:
            faults.append(fault)
    if not readings:
        raise faults[0]
    for cell, one, other in zip(cells, readings[0], readings[-1], strict=True):
        if one != other:
            raise _fault(cell, "is ambiguous; give --trace-format day-first or month-first")
    return readings[0]


def _seconds(cells: list[Cell], day_first: bool) -> list[float]:
    moments = [_moment(cell, day_first) for cell in cells]
    zoned = Counter(moment.tzinfo is not None for moment in moments).most_common(1)[0][0]
    for cell, moment in zip(cells, moments, strict=True):
        if (moment.tzinfo is not None) != zoned:
            raise _fault(cell, f"has {'no' if zoned else 'a'} time zone, unlike the other times")
    return [(moment - moments[0]).total_seconds() for moment in moments]


def _moment(cell: Cell, day_first: bool) -> datetime:
    text = cell[1]
    try:
        if len(text) > 64 or not _TIME_OF_DAY.search(text):
            raise ValueError
        try:
            return datetime.fromisoformat(text)
        except ValueError:
            pass
        short = re.match(r"(\d\d?)[-/.](\d\d?)[-/.]", text)
        # A zone's name is ambiguous, but only the gaps between times matter.
        moment = parser.parse(
            re.sub(r"(/\d{4}):", r"\1 ", text),
            default=datetime(2000, 1, 1),
            dayfirst=day_first and bool(short),
            tzinfos=lambda name, offset: tz.tzoffset(name, offset or 0) if name or offset else None,
        )
        if short and int(short[1]) != (moment.day if day_first else moment.month):
            raise ValueError
    except (ValueError, OverflowError):
        raise _fault(cell, "is not a date with seconds, like the others") from None
    return moment


def _fault(cell: Cell, problem: str) -> UnreadableData:
    """A wrong column may hold prompts, so only what looks like a time is quoted."""
    place, text = cell
    shown = repr(text) if re.fullmatch(r"[-\d\s:.,+/TZ]{0,40}", text) else "the value"
    return UnreadableData(f"{place}: {shown} {problem}")
