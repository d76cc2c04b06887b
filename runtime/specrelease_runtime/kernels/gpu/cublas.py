"""The Triton form with its large products in cuBLAS, which picks its order of sums by shape."""

import math

import torch
from torch import Tensor

from specrelease_runtime.kernels.gpu import rowwise
from specrelease_runtime.kernels.gpu.form import TritonKernels
from specrelease_runtime.kernels.operands import Matrix

# From so many rows cuBLAS is the faster. Below, the time goes to reading weights, and a Triton
# kernel starts on that sooner.
LINEAR_ROWS = 65
SWIGLU_ROWS = 513
_BLOCK = 2048


class CublasKernels(TritonKernels):
    name = "cublas"
    row_invariant = False

    def linear(self, x: Tensor, matrix: Matrix, add_to: Tensor | None = None) -> Tensor:
        if len(x) < LINEAR_ROWS or not _suits(x, matrix):
            return super().linear(x, matrix, add_to)
        # Sixteen bits are too few for logits and for the residual.
        wide = {} if x.dtype == torch.float32 else {"out_dtype": torch.float32}
        if add_to is None:
            out: Tensor = torch.mm(x, matrix.data.T, **wide)  # type: ignore[call-overload]
        else:
            out = torch.addmm(add_to, x, matrix.data.T, **wide, out=add_to)  # type: ignore[call-overload]
        return out if matrix.bias is None else out.add_(matrix.bias)

    def swiglu(self, x: Tensor, gate: Matrix, up: Matrix) -> Tensor:
        if len(x) < SWIGLU_ROWS or not _suits(x, gate) or gate.bias is not None:
            return super().swiglu(x, gate, up)
        gates, ups = x @ gate.data.T, x @ up.data.T
        rowwise.gate_kernel[(len(x), math.ceil(gate.outputs / _BLOCK))](
            gates, ups, gate.outputs, _BLOCK
        )
        return ups


def _suits(x: Tensor, matrix: Matrix) -> bool:
    """cuBLAS takes no int8 weights beside wider inputs."""
    return x.dtype == matrix.data.dtype
