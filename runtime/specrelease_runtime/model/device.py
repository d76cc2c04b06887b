"""The device that a pod was promised. It is outside `kernels/`, whose bytes stored profiles pin."""

import os

import torch


def wanted_device() -> str | None:
    """None leaves the choice to `select_kernels`, which takes the CPU where CUDA cannot start."""
    name = os.environ.get("SPECRELEASE_DEVICE") or None
    if name == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"the device is cuda, but CUDA cannot start: {_why_no_cuda()}")
    return name


def _why_no_cuda() -> str:
    """`is_available` keeps the cause to itself."""
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except (AssertionError, RuntimeError) as error:
        return f"torch {torch.__version__} says: {error}"
    return "torch sees no GPU"
