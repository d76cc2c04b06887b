"""Memory that really goes back to the system, and how much there is."""

import contextlib
import ctypes
import gc
import math
import mmap
import os
import resource
from collections.abc import Sequence
from pathlib import Path

import torch

from specrelease_runtime.kernels import cgroup


def allocate(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, *, lazy: bool = False
) -> torch.Tensor:
    """Allocate zeros. On a CPU they have a mapping of their own, which is gone with the tensor.

    Lazy memory becomes resident one small page at a time, as it is written.
    """
    if device.type != "cpu":
        return torch.zeros(tuple(shape), dtype=dtype, device=device)
    size = math.prod(shape) * dtype.itemsize
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    advice = getattr(mmap, "MADV_NOHUGEPAGE" if lazy else "MADV_HUGEPAGE", None)
    if advice is not None:
        with contextlib.suppress(OSError):  # A kernel may be built without huge pages.
            mapping.madvise(advice)
    return torch.frombuffer(mapping, dtype=dtype).view(tuple(shape))


def release_memory(device: torch.device) -> None:
    """Hand back to the system whatever allocators still hold of dropped models and stores."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()
    trim_heap()


def trim_heap() -> None:
    """The C library keeps freed blocks that lie between live ones, unless it is asked."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def resident_bytes(device: torch.device) -> int:
    """What this process holds: device memory reserved on a GPU, the resident set on a CPU."""
    if device.type == "cuda":
        return torch.cuda.memory_reserved(device)
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    except FileNotFoundError:
        # macOS has no /proc, and offers only the peak.
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def free_bytes(device: torch.device) -> int:
    """What this process could still take, within its container's limit."""
    if device.type == "cuda":
        release_memory(device)
        return torch.cuda.mem_get_info(device)[0]
    free = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    with contextlib.suppress(FileNotFoundError):
        for line in Path("/proc/meminfo").read_text().splitlines():
            if line.startswith("MemAvailable:"):
                free = int(line.split()[1]) * 1024
    limit = cgroup.memory_limit()
    return free if limit is None else max(0, min(free, limit - resident_bytes(device)))
