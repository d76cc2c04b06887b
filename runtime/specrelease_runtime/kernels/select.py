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
    if form not in (None, "c", "triton", "reference"):
        raise ValueError(f"the kernels' form must be c, triton or reference, not {form!r}")
    where = _device(device or ("cuda" if torch.cuda.is_available() and form != "c" else "cpu"))
    torch.set_num_threads(thread_count())
    if form is not None:
        return _make(form, where)
    try:
        return _make("triton" if where.type == "cuda" else "c", where)
    except (ImportError, LibraryError) as error:
        _log.warning("using torch's kernels, which are slower and not row-invariant: %s", error)
        return ReferenceKernels(where)


def _device(name: str) -> torch.device:
    if name not in ("cpu", "cuda"):
        raise ValueError(f"the device must be cpu or cuda, not {name!r}")
    if name == "cuda" and not torch.cuda.is_available():
        raise ValueError("the device is cuda, but torch sees no GPU")
    return torch.device("cuda", 0) if name == "cuda" else torch.device("cpu")


def _make(form: str, device: torch.device) -> Kernels:
    if form == "triton":
        from specrelease_runtime.kernels.gpu.form import TritonKernels

        return TritonKernels(device)
    if form == "reference":
        return ReferenceKernels(device)
    if device.type != "cpu":
        raise ValueError("the C kernels run only on the cpu device")
    return CKernels()
