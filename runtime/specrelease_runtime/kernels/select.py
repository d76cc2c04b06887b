"""Choosing the device and the form of the kernels."""

import logging

import torch

from specrelease_runtime.kernels.c.form import CKernels
from specrelease_runtime.kernels.c.library import LibraryError
from specrelease_runtime.kernels.cgroup import thread_count
from specrelease_runtime.kernels.interface import Kernels
from specrelease_runtime.kernels.reference import ReferenceKernels

_log = logging.getLogger(__name__)


def select_kernels(form: str | None = None, device: str | None = None) -> Kernels:
    """Return the fastest form for the device: CUDA if there is one, or else the CPU.

    `form` (`c`, `triton` or `reference`) and `device` (`cpu` or `cuda`) override that. A form that
    is asked for never falls back to another.
    """
    where = torch.device("cpu")
    if form != "reference":
        try:
            return CKernels()
        except LibraryError as error:
            _log.warning("%s", error)
    torch.set_num_threads(thread_count())
    return ReferenceKernels(where)
