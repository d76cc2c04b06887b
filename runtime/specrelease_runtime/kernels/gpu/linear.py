# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Matrix products. An output is one chain of sums over its inputs, in order and never split."""

import triton
import triton.language as tl

from specrelease_runtime.kernels.gpu.overlap import await_inputs, prefetch, start_next


@triton.jit(do_not_specialize=["rows", "ahead", "late"])
def linear_kernel(
    x,  # [rows, inputs]
    weight,  # [outputs, inputs]
    scales,
    bias,
    up_weight,  # With this the product is SwiGLU, and `weight` is its gate.
    up_scales,
    up_bias,
    out,  # [rows, outputs]
    rows,
    outputs,
    inputs,
    ahead,
    late,
    ADD: tl.constexpr,
    RAGGED: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    # Programs go down bands of 8 row tiles, so that those which run together share the cache.
    band_size = 8 * tl.cdiv(outputs, OUTPUTS)
    band, place = tl.program_id(0) // band_size, tl.program_id(0) % band_size
    height = tl.minimum(tl.cdiv(rows, ROWS) - 8 * band, 8)
    row = (8 * band + place % height) * ROWS + tl.arange(0, ROWS)
    column = place // height * OUTPUTS + tl.arange(0, OUTPUTS)
    k = tl.arange(0, INPUTS)
    real_row = row[:, None] < rows
    row_start = row[:, None].to(tl.int64)
    real_column = column % outputs
    x_at = x + row_start * inputs + k[None, :]
    weight_at = real_column[None, :].to(tl.int64) * inputs + k[:, None]

    if OVERLAP and not RAGGED:
        _prefetch(weight, real_column, inputs, ahead)
        if up_weight is not None:
            _prefetch(up_weight, real_column, inputs, ahead)
    await_inputs(OVERLAP)
    start_next(OVERLAP, late == 0)
    total = tl.zeros((ROWS, OUTPUTS), tl.float32)
    up = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for first in range(0, inputs, INPUTS):
        x_mask = real_row & (k[None, :] < inputs - first) if RAGGED else real_row
        block = tl.load(x_at + first, x_mask, 0.0)
        total = _step(block, weight + first + weight_at, k, inputs - first, total, RAGGED)
        if up_weight is not None:
            up = _step(block, up_weight + first + weight_at, k, inputs - first, up, RAGGED)

    start_next(OVERLAP, late != 0)
    total = _finish(total, scales, bias, real_column)
    if up_weight is not None:
        total = total / (1 + tl.exp(-total)) * _finish(up, up_scales, up_bias, real_column)
    to = out + row_start * outputs + column[None, :]
    real = real_row & (column[None, :] < outputs)
    if ADD:
        total += tl.load(to, real)
    tl.store(to, total, real)


@triton.jit
def _step(block, weight_at, k, left, total, RAGGED: tl.constexpr):
    weights = tl.load(weight_at, k[:, None] < left, 0.0) if RAGGED else tl.load(weight_at)
    return tl.dot(block, weights.to(block.dtype), total, input_precision="ieee")


@triton.jit
def _finish(total, scales, bias, column):
    if scales is not None:
        total *= tl.load(scales + column)[None, :]
    if bias is not None:
        total += tl.load(bias + column)[None, :]
    return total


@triton.jit
def _prefetch(weight, column, inputs, ahead):
    """In four pieces for each output, so that no two threads have the same one."""
    if ahead > 0:
        piece = tl.minimum(ahead, inputs) // 4
        start = column[:, None].to(tl.int64) * inputs + tl.arange(0, 4)[None, :] * piece
        prefetch(weight + start, piece * (weight.dtype.element_ty.primitive_bitwidth // 8))
