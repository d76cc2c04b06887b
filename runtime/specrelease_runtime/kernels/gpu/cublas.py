"""The Triton form with its large products in cuBLAS, which picks its order of sums by shape."""

import math

import torch
from torch import Tensor

from specrelease_runtime.kernels.gpu import rowwise
from specrelease_runtime.kernels.gpu.form import TritonKernels
from specrelease_runtime.kernels.operands import Matrix

# Fewer rows are bound by reading the weights, which the Triton kernels are tuned for. SwiGLU needs
# more, because in cuBLAS it takes another pass over both products.
LINEAR_ROWS = 257
SWIGLU_ROWS = 513
_BLOCK = 2048

# Otherwise cuBLAS may add partial sums in 16 bits.
torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False


class CublasKernels(TritonKernels):
    name = "cublas"
    row_invariant = False

    def linear(self, x: Tensor, matrix: Matrix, add_to: Tensor | None = None) -> Tensor:
        if len(x) < LINEAR_ROWS or not _suits(x, matrix):
            return super().linear(x, matrix, add_to)
        # Sixteen bits are too few for logits and for the residual.
        if x.dtype == torch.float32:
            out = torch.mm(x, matrix.data.T)
        else:
            out = torch.mm(x, matrix.data.T, out_dtype=torch.float32)
        if matrix.bias is not None:
            out += matrix.bias
        # Some versions of torch's `addmm` refuse a sum that is wider than its factors.
        return out if add_to is None else add_to.add_(out)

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
