import os

import pytest

from specrelease_runtime.kernels.cgroup import memory_limit, thread_count


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    monkeypatch.delenv("SPECRELEASE_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "6400000 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_threads_follow_the_quota_and_the_affinity(cgroup, files, threads):
    assert thread_count(cgroup(files)) == threads


def test_the_environment_overrides_the_quota(cgroup, monkeypatch):
    monkeypatch.setenv("SPECRELEASE_THREADS", "5")
    assert thread_count(cgroup({"cpu.max": "100000 100000"})) == 5


@pytest.mark.parametrize("value", ["0", "-1", "two", "1.5", "257"])
def test_a_bad_thread_count_is_refused_by_name(monkeypatch, value):
    monkeypatch.setenv("SPECRELEASE_THREADS", value)
    with pytest.raises(ValueError, match="SPECRELEASE_THREADS"):
        thread_count()


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({"memory.max": "max"}, None),
        ({"memory.max": "4096"}, 4096),
        ({"memory/memory.limit_in_bytes": "8192"}, 8192),
    ],
)
def test_the_memory_limit_is_read_from_either_cgroup_version(cgroup, files, limit):
    assert memory_limit(cgroup(files)) == limit
