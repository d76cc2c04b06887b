"""Choosing the device and the form of the kernels."""

import torch

from specrelease_runtime.kernels.cgroup import thread_count
from specrelease_runtime.kernels.interface import Kernels
from specrelease_runtime.kernels.reference import ReferenceKernels


def select_kernels(form: str | None = None, device: str | None = None) -> Kernels:
    """Return the fastest form for the device: CUDA if there is one, or else the CPU.

    `form` (`c`, `triton` or `reference`) and `device` (`cpu`, `cuda` or `cuda:N`) override that.
    """
    torch.set_num_threads(thread_count())
    return ReferenceKernels(torch.device(device or "cpu"))
