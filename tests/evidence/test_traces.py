from random import Random

import numpy as np
import pytest

from specrelease_evidence.arrivals import random_arrivals, traced_arrivals
from specrelease_evidence.records import UnreadableData
from specrelease_evidence.traces import TimeFormat, read_trace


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
    assert read("time,Größe ms\n1,0\n1,250", "größe ms", encoding="cp1252") == (0, 0.25)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "fewer than two"),
        ("a,b\n1,2\n3,4", "--trace-column"),
        ("time,n\n1,1\n,1\n3,1", "line 3: '' is neither"),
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
