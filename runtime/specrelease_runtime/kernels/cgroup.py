"""The share of the machine that this process's container was given."""

import math
import os
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")
_MAX_THREADS = 256


def thread_count(root: Path = _ROOT) -> int:
    """`SPECRELEASE_THREADS`, or else the cores that affinity and the CPU quota allow."""
    if asked := os.environ.get("SPECRELEASE_THREADS"):
        if not asked.isdecimal() or not 1 <= int(asked) <= _MAX_THREADS:
            raise ValueError(
                f"SPECRELEASE_THREADS must be a whole number from 1 to {_MAX_THREADS}, "
                f"not {asked!r}"
            )
        return int(asked)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota = _numbers(root / "cpu.max") or (
        _numbers(root / "cpu/cpu.cfs_quota_us") + _numbers(root / "cpu/cpu.cfs_period_us")
    )
    allowed = math.ceil(quota[0] / quota[1]) if len(quota) == 2 else _MAX_THREADS
    return min(cores or 1, allowed, _MAX_THREADS)


def memory_limit(root: Path = _ROOT) -> int | None:
    """The container's memory limit in bytes, if it has one."""
    limit = _numbers(root / "memory.max") or _numbers(root / "memory/memory.limit_in_bytes")
    return limit[0] if limit else None


def _numbers(path: Path) -> list[int]:
    """The file's numbers, without the `max` or `-1` that stand for no limit."""
    try:
        return [int(word) for word in path.read_text().split() if word.isdecimal()]
    except OSError:
        return []
