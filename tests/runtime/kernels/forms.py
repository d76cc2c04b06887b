"""A `kernels` fixture that runs a test on each form that this machine has."""

import importlib.util

import pytest
import torch

from specrelease_runtime.kernels.c.form import CKernels, instruction_sets
from specrelease_runtime.kernels.select import select_kernels

CUDA = torch.cuda.is_available()
GPU = [pytest.mark.gpu, pytest.mark.skipif(not CUDA, reason="needs a CUDA device")]
C_FORMS = ["avx512", "avx2", "portable"]
ON_GPU = pytest.param("cuda", marks=GPU)
WITH_CUBLAS = pytest.param("cublas", marks=GPU)
INVARIANT_FORMS = [*C_FORMS, "interpreter", ON_GPU]


def forms(*names):
    return pytest.mark.parametrize("kernels", names, indirect=True)


@pytest.fixture
def kernels(request, monkeypatch):
    if request.param == "reference":
        return select_kernels("reference", "cpu")
    if request.param == "cuda":
        return select_kernels("triton", "cuda")
    if request.param == "cublas":
        return select_kernels("cublas", "cuda")
    if request.param.endswith("interpreter"):
        _interpret(monkeypatch)
        return select_kernels("cublas" if "cublas" in request.param else "triton", "cpu")
    if request.param == "c":
        return CKernels()
    if request.param not in instruction_sets():
        pytest.skip(f"this processor lacks {request.param}")
    return CKernels(request.param)


def _interpret(monkeypatch):
    """What TRITON_INTERPRET=1 does, but whether or not Triton has been imported already."""
    if CUDA:
        pytest.skip("the interpreter would leave this process unable to compile for its GPU")
    if not importlib.util.find_spec("triton"):
        pytest.skip("Triton is not available on this platform")
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    def run(self, *args, **kwargs):
        return InterpretedFunction(self.fn).run(*args, **kwargs)

    def call(self, *args, **kwargs):
        return InterpretedFunction(self.fn)(*args, **kwargs)

    monkeypatch.setattr(JITFunction, "run", run)
    monkeypatch.setattr(JITFunction, "__call__", call)
