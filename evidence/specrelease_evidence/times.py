"""A column of times as seconds. It is read in each way that fits, and the readings must agree."""

import re
from array import array
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from enum import StrEnum
from functools import lru_cache, partial
from itertools import accumulate, chain, pairwise

from specrelease_evidence.records import UnreadableData


class TimeFormat(StrEnum):
    SECONDS = "s"
    MILLISECONDS = "ms"
    MICROSECONDS = "us"
    NANOSECONDS = "ns"
    MINUTES = "minutes"
    HOURS = "hours"
    DAYS = "days"
    DECIMAL_POINT = "decimal-point"
    DECIMAL_COMMA = "decimal-comma"
    DAY_FIRST = "day-first"
    MONTH_FIRST = "month-first"
    YEAR_FIRST = "year-first"
    PAST_MIDNIGHT = "past-midnight"
    UTC = "utc"


PlacedTime = tuple[str, str]
"""A place in the file, and the time as it is written there."""
_Reading = Callable[[str], float]

_HOUR, _DAY, _MICRO = 3600, 86_400, 10**6
_SECONDS_IN = {
    TimeFormat.SECONDS: 1.0,
    TimeFormat.MILLISECONDS: 1e-3,
    TimeFormat.MICROSECONDS: 1e-6,
    TimeFormat.NANOSECONDS: 1e-9,
    TimeFormat.MINUTES: 60.0,
    TimeFormat.HOURS: float(_HOUR),
    TimeFormat.DAYS: float(_DAY),
}
_NUMBERS = {
    name: re.compile(
        rf"[-+]?(\d*|[1-9]\d{{0,2}}([{group} '\u2019]\d{{3}})+)([{point}]\d*)?(e[-+]?\d\d?)?", re.I
    )
    for name, point, group in (
        (TimeFormat.DECIMAL_POINT, ".", ","),
        (TimeFormat.DECIMAL_COMMA, ",", "."),
    )
}
_ORDERS = {
    TimeFormat.DAY_FIRST: ("%d %m %Y", "%d %m %y", "%d %b %y"),
    TimeFormat.MONTH_FIRST: ("%m %d %Y", "%m %d %y", "%d %b %y"),
    TimeFormat.YEAR_FIRST: ("%y %m %d",),
}
_PLAIN_DATES = ("%Y %m %d", "%Y %b %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_WEEKDAY = re.compile(r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b|\bat\b", re.I)
_CLOCK = re.compile(r"\d:\d\d:\d\d")
_MOMENT = re.compile(
    r"(?P<date>.*?)[T :_]?(?<!\d)(?P<h>\d\d?):(?P<m>\d\d):(?P<s>\d\d(?:[.,]\d+)?)"
    r" ?(?P<half>[AaPp]\.?[Mm]\b\.?)? ?(?P<zone>[A-Z]{1,5})?"
    r" ?(?P<offset>[-+]\d\d?(?::?\d\d)?)?(?: [A-Z]{3,5})?(?P<year> \d{4})?"
)
_COMPACT = re.compile(r"((?:19|20)\d{6})[T _-]?(\d{6})(?:\.?(\d{3})|\.(\d+))?(Z|[-+]\d{4})?")
_DIGITS_OF_CLOCK = re.compile(r"([01]\d|2[0-3])[0-5]\d[0-5]\d(\.\d+)?")
_DIGITS_OF_DATE = re.compile(r"20\d\d(0[1-9]|1[0-2])[0-3]\d(\d\d){0,2}")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# Stand-ins for what a time leaves out, earlier than any real one. The second is a leap year.
_NO_DATE, _NO_YEAR = date(1800, 6, 1), 1804


class _Misfit(Exception):
    """Why a cell cannot be read in one way."""


def seconds_of(
    cells: Iterable[PlacedTime],
    formats: Collection[TimeFormat],
    unit: TimeFormat | None,
    marks: str,
) -> Sequence[float]:
    """From the earliest, in the file's order. `marks` are the decimal marks that it may have."""
    rest = iter(cells)
    if (first := next(rest, None)) is None:
        return ()
    given = [it for it in formats if it in _SECONDS_IN]
    if len(given) > 1:
        raise UnreadableData("--trace-format gives more than one unit")
    unit, column = given[0] if given else unit, _Column(first, rest)
    if _CLOCK.search(first[1]) or (not unit and _COMPACT.fullmatch(first[1])):
        return _from_dates(column, formats)
    return _from_numbers(column, formats, unit, marks)


class _Column:
    """Keeps only numbers, so a long trace takes little memory."""

    def __init__(self, first: PlacedTime, rest: Iterable[PlacedTime]) -> None:
        self.first = first
        self._rest = rest
        self._places = array("L")

    def read(self, readings: dict[TimeFormat, _Reading]) -> dict[TimeFormat, Sequence[float]]:
        """Under each reading that fits every cell."""
        fitting = {name: array("d") for name in readings}
        for place, text in chain([self.first], self._rest):
            self._places.append(int(place.rpartition(" ")[2]))
            misfits = []
            for name in tuple(fitting):
                try:
                    fitting[name].append(readings[name](text))
                except _Misfit as misfit:
                    misfits.append(str(misfit))
                    del fitting[name]
            if not fitting:
                raise UnreadableData(f"{place}: {_shown(text)} {misfits[0]}")
        return dict(fitting)

    def agreed(self, readings: dict[TimeFormat, Sequence[float]], doubt: str) -> Sequence[float]:
        one, *others = readings.values()
        for at, value in enumerate(one if others else ()):
            if any(other[at] - other[0] != value - one[0] for other in others):
                raise self.fault(at, f"{doubt}; give --trace-format {' or '.join(readings)}")
        return one

    def fault(self, at: int, problem: str) -> UnreadableData:
        word = self.first[0].partition(" ")[0]
        subject = "the time" if at else _shown(self.first[1])
        return UnreadableData(f"{word} {self._places[at]}: {subject} {problem}")


def _shown(text: str) -> str:
    """A wrong column may hold prompts, so only what looks like a time is quoted."""
    return repr(text) if re.fullmatch(r"[-\d\s:.,+/TZ]{0,40}", text) else "the value"


def _from_numbers(
    column: _Column, formats: Collection[TimeFormat], unit: TimeFormat | None, marks: str
) -> Sequence[float]:
    chosen = [it for it in _NUMBERS if it in formats]
    readings = column.read({it: partial(_number, it) for it in chosen or _NUMBERS})
    if TimeFormat.DECIMAL_POINT in readings and "," not in marks and not chosen:
        # 1.250 is a fraction, unless the file is of a kind that writes decimal commas.
        point, comma = readings[TimeFormat.DECIMAL_POINT], readings.get(TimeFormat.DECIMAL_COMMA)
        if comma and all(abs(it) <= abs(other) for it, other in zip(point, comma, strict=True)):
            del readings[TimeFormat.DECIMAL_COMMA]
    numbers = column.agreed(readings, "has a mark that may stand for thousands or decimals")
    scale, least = _SECONDS_IN[unit or _unit_by_size(column, numbers)], min(numbers)
    return array("d", ((number - least) * scale for number in numbers))


def _number(mark: TimeFormat, text: str) -> float:
    if len(text) <= 40 and _NUMBERS[mark].fullmatch(text):
        group = "," if mark is TimeFormat.DECIMAL_POINT else "."
        with suppress(ValueError):
            return float(re.sub(f"[{group} '\u2019]", "", text).replace(",", "."))
    raise _Misfit("is neither a number like the others nor a time with hours, minutes and seconds")


def _unit_by_size(column: _Column, numbers: Sequence[float]) -> TimeFormat:
    least, most, text = min(numbers), max(numbers), column.first[1]
    if 36_526 < least < 73_050 and most - least < 32:
        raise column.fault(0, "may be a spreadsheet's date; give --trace-format days or s")
    is_clock = (
        _DIGITS_OF_CLOCK.fullmatch(text)
        and least // 100 != most // 100
        and all(it < 240_000 and it % 100 < 60 and it % 10_000 < 6000 for it in numbers)
    )
    if is_clock or _DIGITS_OF_DATE.fullmatch(text):
        advice = "write it like 2024-12-31 23:59:59, or give its unit, as with --trace-format s"
        raise column.fault(0, f"may be the digits of a date or a clock; {advice}")
    if most < 1e9:
        return TimeFormat.SECONDS
    # Counted from 1970, only one unit puts a time between 2001 and 2096.
    for unit, scale in _SECONDS_IN.items():
        if scale <= 1 and least * scale >= 1e9 and most * scale < 4e9:
            return unit
    at = numbers.index(least if least < 1e9 else most)
    raise column.fault(at, "has a size that shows no unit; give --trace-format s, ms, us or ns")


def _from_dates(column: _Column, formats: Collection[TimeFormat]) -> Sequence[float]:
    text = column.first[1]
    orders = [it for it in _ORDERS if it in formats] or list(_ORDERS)
    if _COMPACT.fullmatch(text) or re.match(r"\d{4}", text):
        orders = orders[:1]
    zones: list[str] = []

    def microseconds(order: TimeFormat, text: str) -> float:
        moment, zone = _moment(text, order)
        if not _NO_DATE.year <= moment.year < 2200:
            raise _Misfit("is centuries away; remove its row")
        if not zones:
            zones.append(zone)
        if zone != zones[0]:
            raise _Misfit(
                "differs from the first time in whether it has a time zone, or in the zone's name, "
                "which may stand for several offsets; write each with an offset, such as -05:00"
            )
        return (moment - _EPOCH) // timedelta.resolution

    readings = column.read({it: partial(microseconds, it) for it in orders})
    moments = column.agreed(readings, "has a date that can be read in several orders")
    first, last = (_EPOCH + timedelta(microseconds=it) for it in (min(moments), max(moments)))
    if first.year <= _NO_YEAR < last.year or first.year < _NO_YEAR == last.year:
        raise column.fault(moments.index(min(moments)), "lacks part of its date, unlike the others")
    if first.year == _NO_YEAR and first.month != last.month:
        raise column.fault(0, "has no year, and the month changes; add the year")
    if first.year < _NO_YEAR:
        moments = _without_dates(column, moments, TimeFormat.PAST_MIDNIGHT in formats)
    elif not zones[0] and TimeFormat.UTC not in formats:
        _refuse_a_change_of_clocks(column, moments)
    least = min(moments)
    return array("d", ((moment - least) / _MICRO for moment in moments))


def _without_dates(column: _Column, moments: Sequence[float], wraps: bool) -> Sequence[float]:
    """A log may be a little out of order, so a short step back stays within its day."""
    slack, day = _HOUR / 2 * _MICRO, _DAY * _MICRO
    steps = (after - before for before, after in pairwise(moments))
    if wraps:
        return array("d", accumulate(((it + slack) % day - slack for it in steps), initial=0.0))
    for at, step in enumerate(steps, start=1):
        if not -slack <= step <= day / 2:
            advice = "add dates, or give --trace-format past-midnight if the rows are in order"
            raise column.fault(at, f"has no date, and may be on another day; {advice}")
    return moments


def _refuse_a_change_of_clocks(column: _Column, moments: Sequence[float]) -> None:
    """Most clocks change by an hour, early on a Sunday in spring or autumn."""
    for at, (before, after) in enumerate(pairwise(moments), start=1):
        step = (after - before) / _MICRO
        if -_HOUR < step < 600 - _HOUR or _HOUR <= step < _HOUR + 600:
            then = _EPOCH + timedelta(microseconds=before)
            if then.weekday() == 6 and then.hour < 4 and then.month in (3, 4, 9, 10, 11):
                advice = "write offsets, or give --trace-format utc if the clock did not change"
                raise column.fault(at, f"jumps an hour, as with daylight saving; {advice}")


def _moment(text: str, order: TimeFormat) -> tuple[datetime, str]:
    """And its zone: empty if it has none, and UTC if its offset is known."""
    if compact := _COMPACT.fullmatch(text):
        text = f"{compact[1]}T{compact[2]}.{compact[3] or compact[4] or 0}{compact[5] or ''}"
    if compact or _CLOCK.search(text):
        with suppress(ValueError):
            moment = datetime.fromisoformat(text)
            return (moment, "UTC") if moment.tzinfo else (moment.replace(tzinfo=UTC), "")
        if len(text) <= 64 and (parts := _MOMENT.fullmatch(text.strip("[]"))):
            with suppress(ValueError):
                return _assembled(parts, order)
    advice = "; if it is a count, give its unit with --trace-format" if compact else ""
    raise _Misfit(f"is not a date with seconds, like the others{advice}")


def _assembled(parts: re.Match[str], order: TimeFormat) -> tuple[datetime, str]:
    hour, zone, offset = int(parts["h"]), parts["zone"] or "", parts["offset"]
    if parts["half"]:
        hour = hour % 12 + 12 * (parts["half"][0] in "Pp")
    shift = "+0000"
    if offset:
        hours, minutes = (offset[1:], "00") if len(offset) < 4 else (offset[1:-2], offset[-2:])
        shift = f"{offset[0]}{hours.rstrip(':'):0>2}{minutes}"
    clock = time.fromisoformat(f"{hour:02}:{parts['m']}:{parts['s']}{shift}")
    day = _date(parts["date"] + (parts["year"] or ""), order)
    return datetime.combine(day, clock), "UTC" if offset or zone in ("Z", "GMT") else zone


@lru_cache(maxsize=1024)
def _date(text: str, order: TimeFormat) -> date:
    words = " ".join(re.findall(r"\d+|[A-Za-z]+", _WEEKDAY.sub("", text)))
    if not text:
        return _NO_DATE
    if re.fullmatch(r"\d{8}", words):
        return date.fromisoformat(words)
    if re.fullmatch(r"[A-Za-z]+ \d\d?|\d\d? [A-Za-z]+", words):
        words += f" {_NO_YEAR}"
    for form in (*_PLAIN_DATES, *_ORDERS[order]):
        with suppress(ValueError):
            return datetime.strptime(words, form).date()
    raise ValueError
