import tracemalloc
from datetime import UTC, datetime, timedelta, timezone
from random import Random

import numpy as np
import pytest

from specrelease_evidence.arrivals import random_arrivals, traced_arrivals
from specrelease_evidence.records import UnreadableData
from specrelease_evidence.times import TimeFormat
from specrelease_evidence.traces import read_trace


@pytest.fixture
def read(tmp_path):
    def read(text, *options, encoding="utf-8"):
        (tmp_path / "trace").write_bytes(text.encode(encoding))
        return read_trace(tmp_path / "trace", *options)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "TIMESTAMP,Tokens\n2023-11-16 23:59:59.0000000,4\n2023-11-17 00:00:00.5,9\n"
        "2023-11-17 00:00:03,1",
        "Requests\r\nDate: 1 May\r\n\r\nid;Arrival time (s)\r\n1;10\r\n;\r\n2;11,5\r\n3;14\r\n",
        "sep=|\nn|time_ms\n1|4000\n2|0\n3|1500\n",
        'ts\tnote\n1700000000000\t"a\nb"\nts\tnote\n1700000001500\t\n1700000004000\t\n',
        "ts\n1700000000000000000\n1700000001500000000\n1700000004000000000",
        'time,n\n"1,000.0",1\n"1,001.5",1\n"1,004.0",1',
        "Date,Time\n30/11/2023,11:59:59 PM\n01/12/2023,12:00:00.5 AM\n01/12/2023,12:00:03 AM",
        "time\n01/02/2024 10:00:00\n01/02/2024 10:00:01.5\n01/02/2024 10:00:04",
        "time\n2024-01-02T10:00:00Z\n2024-01-02T11:00:01.5+01:00\n2024-01-02T10:00:04Z",
        "0\n1.5\n4\n",
        "[0, 1.5, 4]",
        '{"arrived_at": 2}\n{"n": 1, "arrived_at": "3.5"}\n{"arrived_at": 6}',
        "\n".join(f'{{"timestamp": {ms}, "hash_ids": []}}' for ms in (0, 1500, 4000)),
    ],
    ids=range(13),
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_trace_reads_the_same_however_it_was_saved(read, text, encoding):
    assert read(text, encoding=encoding) == (0, 1.5, 4)


def test_an_ambiguous_time_is_refused_until_its_format_is_given(read):
    dates = "time\n01/02/2024 10:00:00\n02/02/2024 10:00:00"
    serials = "time\n45246.25\n45246.75"
    for text in (dates, serials):
        with pytest.raises(UnreadableData, match="--trace-format"):
            read(text)
    assert read(dates, None, TimeFormat.DAY_FIRST) == (0, 86_400)
    assert read(dates, None, TimeFormat.MONTH_FIRST) == (0, 31 * 86_400)
    assert read(serials, None, TimeFormat.DAYS) == (0, 43_200)


def test_a_column_can_be_named(read):
    assert read("time,Größe ms\n1,0\n1,250", "größe ms") == (0, 0.25)
    assert read("time,sentMs\n1,0\n1,250", "sentms") == (0, 0.25)


def test_bytes_that_are_not_utf_8_matter_only_in_a_time(read):
    assert read("time,city\n1,Köln\n3,Köln", encoding="cp1252") == (0, 2)
    with pytest.raises(UnreadableData, match="line 3"):
        read("time\n1\n3\xa0000", encoding="cp1252")


def minute(form, start="2024-12-31 23:59:30"):
    """61 arrivals, a second apart."""
    moments = (datetime.fromisoformat(start) + timedelta(seconds=it) for it in range(61))
    return "time\tn\n" + "".join(f"{it:{form}}\t1\n" for it in moments)


def over_the_change(form):
    start = datetime(2024, 11, 3, 5, 59, 30, tzinfo=UTC)
    zones = [timezone(timedelta(hours=-4), "EDT")] * 30 + [
        timezone(timedelta(hours=-5), "EST")
    ] * 31
    moments = ((start + timedelta(seconds=at)).astimezone(it) for at, it in enumerate(zones))
    return "time\n" + "".join(f"{it:{form}}\n" for it in moments)


@pytest.mark.parametrize(
    "text",
    [
        *map(
            minute, ("%Y%m%d%H%M%S", "%Y%m%d%H%M%S000", "%Y%m%dT%H%M%SZ", "%Y/%m/%d %H:%M:%S EST")
        ),
        *map(minute, ("%d.%m.%Y %H:%M:%S", "%m/%d/%Y %I:%M:%S %p", "%d/%b/%Y:%H:%M:%S +0100")),
        *map(minute, ("%a, %d %b %Y %H:%M:%S GMT", "%a %b %d %H:%M:%S UTC %Y")),
        *map(minute, ("%B %d, %Y, %I:%M:%S %p", "%Y-%m-%d %H:%M:%S +0000 UTC")),
        minute("%H:%M:%S", "2024-12-31 11:59:30"),
        minute("%b %d %H:%M:%S", "2024-02-28 23:59:30"),
        *map(over_the_change, ("%Y-%m-%d %H:%M:%S%z", "%d %b %Y %H:%M:%S GMT%z")),
    ],
    ids=lambda text: text.splitlines()[1],
)
def test_a_minute_of_arrivals_lasts_a_minute(read, text):
    assert read(text) == tuple(range(61))


@pytest.mark.parametrize(
    ("text", "cause", "option"),
    [
        (minute("%H:%M:%S"), "line 32: .* no date.*past-midnight", TimeFormat.PAST_MIDNIGHT),
        (minute("%y/%m/%d %H:%M:%S", "2024-01-02 23:59:30"), "line 32: .*year-first", "year-first"),
        (minute("%H%M%S"), "line 2: .*digits of a date or a clock", None),
        (minute("%y%m%d%H%M%S"), "shows no unit", None),
        (minute("%b %d %H:%M:%S"), "no year", None),
        (over_the_change("%Y-%m-%d %H:%M:%S %Z"), "line 32: .*zone's name.*offset", None),
        (over_the_change("%Y-%m-%d %H:%M:%S"), "line 32: .*daylight saving.*utc", None),
    ],
    ids=range(7),
)
def test_a_minute_that_could_be_misread_is_refused_with_what_settles_it(read, text, cause, option):
    with pytest.raises(UnreadableData, match=cause):
        read(text)
    if option:
        assert read(text, None, TimeFormat(option)) == tuple(range(61))


def test_formats_combine(read):
    text = "time;n\n1.250;1\n2.500;1"
    with pytest.raises(UnreadableData, match=r"line 3.*decimal-point or decimal-comma"):
        read(text)
    assert read(text, None, TimeFormat.DECIMAL_COMMA, TimeFormat.MILLISECONDS) == (0, 1.25)
    assert read(text.replace(";", ",")) == (0, 1.25)
    jump = "time\n2024-03-10 01:59:59\n2024-03-10 03:00:00"
    with pytest.raises(UnreadableData, match="daylight saving"):
        read(jump)
    assert read(jump, None, TimeFormat.UTC) == (0, 3601)


@pytest.mark.parametrize(
    ("text", "remark"),
    [
        ("id,time\n,(ms)\n1,0\n2,1500\n3,4000", None),
        ("id,time\n#1,0\n#2,1.5\n#3,4", None),
        ("task,time\nchat,0\nsum,1.5\nsum,4", None),
        ("```csv\ntime,n\n-,tokens\n0,1\n1.5,1\n4,1\n```", None),
        ("id,time\n1,0\n2,1.5\n3,4\nTotal,5.5\nAverage,1.8", "from line 5 on it holds totals"),
        ("id,time\n1,0\n2,\n3,1.5\n4,4", "line 3 has no time"),
        ('{"ts": 0}\n{"ts": null}\n{"ts": 1.5}\n{"ts": 4}', "line 2 has no time"),
        ("time,timestamp\n9,0\n8,1.5\n7,4", "from timestamp, not time"),
    ],
)
def test_what_is_not_an_arrival_is_left_out_and_named(tmp_path, text, remark):
    (tmp_path / "trace").write_text(text)
    notes = []
    assert read_trace(tmp_path / "trace", note=notes.append) == (0, 1.5, 4)
    assert [remark in it for it in notes] == [True] * bool(remark)


@pytest.mark.parametrize(
    ("start", "row"),
    [
        ("time,in,out\n", "2024-01-02 10:00:00.{:06},3740,440\n"),
        ("", '{{"timestamp": {}.5, "input_length": 3740}}\n'),
    ],
    ids=["csv", "json-lines"],
)
def test_a_trace_takes_little_more_memory_than_its_text(tmp_path, start, row):
    size = (tmp_path / "trace").write_text(start + "".join(map(row.format, range(10_000))))
    tracemalloc.start()
    try:
        assert len(read_trace(tmp_path / "trace")) == 10_000
        assert tracemalloc.get_traced_memory()[1] < 2 * size + (1 << 20)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "fewer than two"),
        ("a,b\n1,2\n3,4", "--trace-column"),
        ("time,n\n1,1\n,1\n,1\n3,1", "line 3: 2 of 4 rows have no time"),
        ('time,n\n1,1\n2,1\n3,"secret\n4,1', "line 4 is not CSV"),
        ("time,n\n1,1\n2,5,1", "line 3 has more cells"),
        ("time\n1700000000\n0\n1700000001", "line 3.*no unit"),
        ("time\nfortnights\n1\n2", "line 2"),
        ('{"time": 1}\n{"time_ms": 2}', "line 2.*unit differs"),
        ("time\n2024-01-02 10:00:00\n10:00:01", "line 3.*lacks part of its date"),
        ("time\n2024-01-02 10:00:00Z\n0001-01-01 00:00:00Z", "line 3.*centuries"),
        ("time\n1\nsecret", "line 3: the value is neither"),
        ("time\n1\nnan", "line 3"),
        ("time\n# a comment\n1\n#N/A\n3", "line 4"),
        ("time\n15:46.7\n15:51.0", "line 2: '15:46.7' is neither"),
        ("time;n\n1,250;1\n2,500;1", "thousands or decimals"),
        ("time\n5\n5", "all its times are equal"),
        ("time\n2024-01-02 10:00:00\n2024-01-02 10:00:01\n2024-01-02 10:00:02Z", "line 4.*zone"),
    ],
)
def test_a_fault_is_named_with_its_line(read, text, cause):
    with pytest.raises(UnreadableData, match=cause):
        read(text)


@pytest.mark.parametrize("burstiness", [1, 3])
def test_random_arrivals_have_the_rate_and_burstiness_asked_for(burstiness):
    gaps = np.diff(random_arrivals(20_000, 4, burstiness, Random(0)))
    assert (1 / gaps.mean(), gaps.std() / gaps.mean()) == pytest.approx((4, burstiness), rel=0.06)


def test_a_trace_is_sped_up_and_its_silences_are_cut_short():
    assert traced_arrivals([10, 12, 5000, 5001], speed=2) == [0, 1, 61, 61.5]
