"""Compile, with no GPU, every launch that an 8B model makes. Prints each kernel and its memory.

It runs as its own process, because one that has used Triton's interpreter can no longer compile.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from specrelease_runtime.kernels.acceptance import Branch
from specrelease_runtime.kernels.gpu.cublas import SWIGLU_ROWS, CublasKernels
from specrelease_runtime.kernels.gpu.form import TritonKernels
from specrelease_runtime.kernels.noise import Draw
from specrelease_runtime.kernels.operands import Layer, Matrix, Norm, Pages, Rows, Weights
from specrelease_runtime.kernels.shaping import Filter, Trial


def compile_launches(capability):
    """Turn launches into compilations, and return what they will have compiled."""
    compiled = {}

    def run(kernel, *args, grid, warmup, **kwargs):
        given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        signature, constants, attributes = {}, {}, {}
        for index, parameter in enumerate(kernel.params):
            value = given.pop(parameter.name)
            if parameter.is_constexpr or value is None:
                signature[parameter.name], constants[parameter.name] = "constexpr", value
                continue
            signature[parameter.name] = mangle_type(value)
            aligned = torch.is_tensor(value) or (type(value) is int and value % 16 == 0)
            if aligned and not (
                parameter.do_not_specialize or parameter.do_not_specialize_on_alignment
            ):
                attributes[(index,)] = [["tt.divisibility", 16]]
        source = ASTSource(kernel, signature, constants, attributes)
        binary = triton.compile(source, GPUTarget("cuda", capability, 32), given)
        assert binary.asm["cubin"]
        compiled[binary.hash] = (kernel.__name__, binary.metadata.shared)

    JITFunction.run = run
    return compiled


def launch_everything(kernels):
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype)

    def matrix(outputs, inputs):
        return Matrix(empty(16), outputs, inputs)

    norm = Norm(empty(16, dtype=torch.float32), 1e-5)
    qkv, output, head = matrix(6144, 4096), matrix(4096, 4096), matrix(128256, 4096)
    gate, down = matrix(14336, 4096), matrix(4096, 14336)
    layer = Layer(norm, qkv, norm, norm, 0, output, norm, gate, gate, down)
    weights = Weights(head, (layer,), norm, head, norm.scale)
    pages = Pages(*empty(2, 1, 1, 8, 16, 128))
    for count in (1, 512):
        zeros = torch.zeros(count, dtype=torch.int32)
        logits = kernels.forward(weights, pages, Rows(zeros, zeros, zeros, zeros[None], zeros[:1]))
    scaled = Matrix(empty(16, dtype=torch.int8), 4096, 4096, scales=norm.scale)
    kernels.swiglu(kernels.embed(scaled, zeros[:1]).bfloat16(), scaled, scaled)
    square = Matrix(empty(64, 64), 64, 64)
    CublasKernels(kernels.device).swiglu(empty(SWIGLU_ROWS, 64), square, square)
    kernels.log_softmax(logits)
    kernels.filter(logits, [Filter(0, 1.0)])
    kernels.resample(logits, [Trial(0, 1.0, 0.5)], kernels.upload([0]))
    kernels.noise_bits(Draw(), 16)
    kernels.accept(kernels.sample(logits, [Draw()]), [Branch((), 0, 1)])


if __name__ == "__main__":
    capability = int(sys.argv[1])
    compiled = compile_launches(capability)
    launch_everything(TritonKernels(torch.device("cpu"), generation=capability // 10))
    print(json.dumps(list(compiled.values())))
