# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Embedding, norm, gating, and rope with the KV write. A program sees one row."""

import triton
import triton.language as tl

from specrelease_runtime.kernels.gpu.overlap import await_inputs


@triton.jit(do_not_specialize_on_alignment=["tokens"])
def embed_kernel(table, scales, tokens, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    token = tl.load(tokens + row).to(tl.int64)
    values = tl.load(table + token * WIDTH + at, at < WIDTH).to(tl.float32)
    if scales is not None:
        values *= tl.load(scales + token)
    tl.store(out + row * WIDTH + at, values, at < WIDTH)


@triton.jit
def gate_kernel(gates, ups, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """SwiGLU from its two products, written over `ups`."""
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, real = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    gate, up = tl.load(gates + at, real).to(tl.float32), tl.load(ups + at, real).to(tl.float32)
    tl.store(ups + at, gate / (1 + tl.exp(-gate)) * up, real)


@triton.jit
def norm_kernel(
    x, scale, out, epsilon, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
):
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    scales = tl.load(scale + at, at < WIDTH)
    await_inputs(OVERLAP)
    values = tl.load(x + row * WIDTH + at, at < WIDTH, 0.0)
    inverse = tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon)
    tl.store(out + row * WIDTH + at, values * inverse * scales, at < WIDTH)


@triton.jit(
    do_not_specialize=["table_stride"],
    do_not_specialize_on_alignment=["positions", "sequences", "tables"],
)
def rotate_kernel(
    qkv,  # [rows, heads + 2 * kv_heads, DIM]
    rope,
    query_scale,
    key_scale,
    queries,  # [rows, heads, DIM]
    keys,
    values,
    positions,  # A negative one marks a row of padding.
    sequences,
    tables,
    table_stride,
    epsilon,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position = tl.load(positions + row)
    if position < 0:
        return
    table = tables + tl.load(sequences + row) * table_stride
    page = tl.load(table + position // PAGE).to(tl.int64)
    slot = ((page * KV_HEADS + kv_head) * PAGE + position % PAGE) * DIM
    at = tl.arange(0, DIM_BLOCK // 2)[None, :]
    real = at < DIM // 2
    cos = tl.load(rope + position * DIM + at, real)
    sin = tl.load(rope + position * DIM + DIM // 2 + at, real)

    await_inputs(OVERLAP)
    source = qkv + row * (GROUP + 2) * KV_HEADS * DIM
    member = tl.arange(0, GROUP_BLOCK)[:, None]
    head, real_head = (kv_head * GROUP + member) * DIM, real & (member < GROUP)
    key = source + (GROUP * KV_HEADS + kv_head) * DIM
    query_low, query_high = _halves(source + head, at, real_head, query_scale, epsilon, DIM)
    key_low, key_high = _halves(key, at, real, key_scale, epsilon, DIM)
    value_low, value_high = _halves(key + KV_HEADS * DIM, at, real, None, epsilon, DIM)

    query = queries + row * GROUP * KV_HEADS * DIM + head + at
    tl.store(query, query_low * cos - query_high * sin, real_head)
    tl.store(query + DIM // 2, query_high * cos + query_low * sin, real_head)
    tl.store(keys + slot + at, key_low * cos - key_high * sin, real)
    tl.store(keys + slot + at + DIM // 2, key_high * cos + key_low * sin, real)
    tl.store(values + slot + at, value_low, real)
    tl.store(values + slot + at + DIM // 2, value_high, real)


@triton.jit
def _halves(heads, at, real, scale, epsilon, DIM: tl.constexpr):
    """Load each head's two halves, normalised if there is a scale."""
    low, high = tl.load(heads + at, real, 0.0), tl.load(heads + at + DIM // 2, real, 0.0)
    if scale is not None:
        inverse = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + epsilon)[:, None]
        low = low * inverse * tl.load(scale + at, at < DIM // 2, 0.0)
        high = high * inverse * tl.load(scale + at + DIM // 2, at < DIM // 2, 0.0)
    return low, high
