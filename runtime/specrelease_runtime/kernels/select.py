"""Choosing the device and the form of the kernels."""

import logging
import os
from collections.abc import Sequence

import torch

from specrelease_runtime.kernels.c.form import CKernels
from specrelease_runtime.kernels.c.library import LibraryError
from specrelease_runtime.kernels.cgroup import thread_count
from specrelease_runtime.kernels.interface import Kernels
from specrelease_runtime.kernels.reference import ReferenceKernels

_log = logging.getLogger(__name__)


def select_kernels(
    form: str | None = None,
    device: str | None = None,
    *,
    row_invariant: bool = True,
    graph_buckets: Sequence[int] | None = None,
) -> Kernels:
    """Return the fastest form for the device: CUDA if there is one, or else the CPU.

    Without `row_invariant`, a GPU uses cuBLAS where that is faster. `form` (`c`, `triton`, `cublas`
    or `reference`) and `device` (`cpu` or `cuda`) override the choice. A form that is asked for
    never falls back to another.
    """
    if form not in (None, "c", "triton", "cublas", "reference"):
        raise ValueError(f"the kernels' form must be c, triton, cublas or reference, not {form!r}")
    where = _device(device or ("cuda" if torch.cuda.is_available() and form != "c" else "cpu"))
    torch.set_num_threads(thread_count())
    if form is not None:
        return _make(form, where, graph_buckets)
    on_gpu = "triton" if row_invariant else "cublas"
    try:
        return _make(on_gpu if where.type == "cuda" else "c", where, graph_buckets)
    except (ImportError, LibraryError) as error:
        _log.warning("using torch's kernels, which are slower and not row-invariant: %s", error)
        return ReferenceKernels(where)


def _device(name: str) -> torch.device:
    if name not in ("cpu", "cuda"):
        raise ValueError(f"the device must be cpu or cuda, not {name!r}")
    if name == "cuda" and not torch.cuda.is_available():
        raise ValueError("the device is cuda, but torch sees no GPU")
    return torch.device("cuda", 0) if name == "cuda" else torch.device("cpu")


def _make(form: str, device: torch.device, graph_buckets: Sequence[int] | None) -> Kernels:
    if form in ("triton", "cublas"):
        from specrelease_runtime.kernels.gpu.cublas import CublasKernels
        from specrelease_runtime.kernels.gpu.form import TritonKernels

        kind = TritonKernels if form == "triton" else CublasKernels
        return kind(device, graph_buckets=graph_buckets)
    if form == "reference":
        return ReferenceKernels(device)
    if device.type != "cpu":
        raise ValueError("the C kernels run only on the cpu device")
    return CKernels(os.environ.get("SPECRELEASE_INSTRUCTION_SET"))
