# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Matrix products. An output is one chain of sums over its inputs, in order and never split."""

from dataclasses import dataclass

import triton
import triton.language as tl

from specrelease_runtime.kernels.gpu.overlap import await_inputs


@dataclass(frozen=True)
class Tile:
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


# For up to so many rows: the tiles of a narrow, a middling and a wide matrix, and of SwiGLU's two.
# Hopper's were the fastest of a sweep over the shapes of an 8B model.
_HOPPER = {
    16: ((16, 32, 256, 4, 7), (16, 64, 128, 4, 6), (16, 64, 128, 4, 4), (16, 32, 256, 4, 3)),
    64: ((64, 32, 256, 4, 4), (64, 64, 128, 4, 5), (64, 64, 128, 4, 3), (64, 64, 64, 4, 6)),
    128: ((64, 64, 128, 4, 5), (64, 128, 128, 4, 4), (128, 256, 64, 8, 4), (128, 128, 64, 8, 4)),
    192: ((64, 128, 128, 4, 4), (64, 128, 64, 4, 4), (128, 256, 64, 8, 4), (64, 128, 64, 4, 5)),
    512: ((64, 128, 128, 4, 4), (128, 256, 64, 8, 4), (128, 256, 64, 8, 4), (128, 128, 64, 8, 4)),
    2**31: ((128, 256, 64, 8, 4), (128, 256, 64, 8, 4), (128, 256, 64, 8, 4), (128, 128, 64, 8, 3)),
}
# These fit the 99 KiB of shared memory that the smaller Ampere and Ada chips have.
_AMPERE = {
    16: ((16, 32, 256, 4, 4), (16, 32, 256, 4, 4), (16, 64, 128, 4, 4), (16, 32, 128, 4, 4)),
    64: ((64, 32, 128, 4, 4), (64, 64, 64, 4, 4), (64, 64, 64, 4, 4), (64, 64, 64, 4, 4)),
    2**31: ((128, 128, 64, 8, 3), (128, 128, 64, 8, 3), (128, 128, 64, 8, 3), (128, 64, 64, 8, 3)),
}
_ONLY = Tile(64, 64, 32, 4, 3)
_NARROW, _WIDE = 4096, 16384

WARM_UP_ROWS = (16, 64, 128, 192, 512, 513)
"""Batches of these sizes meet every tile."""


def choose_tile(generation: int, rows: int, outputs: int, gated: bool, itemsize: int) -> Tile:
    """The tile may follow the row count only where every tile sums alike.

    Ampere and Ada have one matrix instruction for all tiles, and Hopper's two agree to the bit.
    """
    table = {8: _AMPERE, 9: _HOPPER}.get(generation)
    if table is None or itemsize != 2:
        return _ONLY
    tiles = next(tiles for limit, tiles in table.items() if rows <= limit)
    return Tile(*tiles[3 if gated else (outputs > _NARROW) + (outputs >= _WIDE)])


@triton.jit(do_not_specialize=["rows"])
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

    await_inputs(OVERLAP)
    total = tl.zeros((ROWS, OUTPUTS), tl.float32)
    up = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for first in range(0, inputs, INPUTS):
        x_mask = real_row & (k[None, :] < inputs - first) if RAGGED else real_row
        block = tl.load(x_at + first, x_mask, 0.0)
        total = _step(block, weight + first + weight_at, k, inputs - first, total, RAGGED)
        if up_weight is not None:
            up = _step(block, up_weight + first + weight_at, k, inputs - first, up, RAGGED)

    total = _finish(total, scales, bias, real_column)
    up = _finish(up, up_scales, up_bias, real_column)
    if up_weight is not None:
        total = total / (1 + tl.exp(-total)) * up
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
