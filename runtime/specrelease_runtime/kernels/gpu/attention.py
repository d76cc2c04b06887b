# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Ragged paged attention, for prefill, decode and verification alike.

Keys go in tiles by absolute position, dealt in turn to SPLITS running sums so that one sequence can
fill the chip, and a second kernel merges those. A query's place in its block follows from its
position too. Keys that only its neighbours see add exact zeros, so the batch leaves no trace.
"""

import triton
import triton.language as tl

from specrelease_runtime.kernels.gpu.overlap import await_inputs

SPLITS = 8


@triton.jit(
    do_not_specialize=["rows", "table_stride", "ways", "window"],
    do_not_specialize_on_alignment=["positions", "sequences", "tables"],
)
def attend_kernel(
    queries,  # [rows, heads, DIM]
    keys,  # [pages, KV_HEADS, PAGE, DIM]
    values,
    partials,  # [rows, heads, SPLITS, DIM]
    statistics,  # [rows, heads, SPLITS, 2]: the largest score, and the sum of weights
    positions,
    sequences,
    tables,
    table_stride,
    rows,
    ways,  # How many programs share a block's splits, which changes no result.
    window,
    scale,  # 1 / sqrt(DIM), for powers of 2
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    SPAN: tl.constexpr = QUERIES // GROUP
    # Later rows have more to do, so they start first.
    leader = rows - 1 - tl.program_id(0) // (KV_HEADS * ways)
    kv_head, way = tl.program_id(0) // ways % KV_HEADS, tl.program_id(0) % ways
    start, sequence = tl.load(positions + leader), tl.load(sequences + leader)
    continues = tl.load(sequences + leader - 1, leader > 0, -1) == sequence
    # A block is a sequence's rows within an aligned span of positions. Its first row runs it.
    if (start < 0) | (continues & (start % SPAN != 0)):
        return
    place = tl.arange(0, QUERIES)
    position = start // SPAN * SPAN + place // GROUP
    row = leader + position - start
    real = (place < SPAN * GROUP) & (row >= leader) & (row < rows)
    real &= tl.load(sequences + row, real, -1) == sequence
    end = tl.max(tl.where(real, position, 0)) + 1
    if way * KEYS >= end:
        return

    head = (row.to(tl.int64) * KV_HEADS + kv_head) * GROUP + place % GROUP
    dim = tl.arange(0, DIM_BLOCK)[None, :]
    table = tables + sequence * table_stride
    oldest = tl.maximum(start - window + 1, 0)
    await_inputs(OVERLAP)
    query = tl.load(queries + head[:, None] * DIM + dim, real[:, None] & (dim < DIM), 0.0)
    for split in range(way, tl.minimum(tl.cdiv(end, KEYS), SPLITS), ways):
        top = tl.full((QUERIES,), -1e30, tl.float32)
        total = tl.zeros((QUERIES,), tl.float32)
        mixed = tl.zeros((QUERIES, DIM_BLOCK), tl.float32)
        for first in range((oldest // (KEYS * SPLITS) * SPLITS + split) * KEYS, end, KEYS * SPLITS):
            seen = first + tl.arange(0, KEYS)
            held = (seen >= oldest) & (seen < end)
            page = tl.load(table + seen // PAGE, held, 0).to(tl.int64)
            slot = ((page * KV_HEADS + kv_head) * PAGE + seen % PAGE)[:, None] * DIM + dim
            key = tl.load(keys + slot, held[:, None] & (dim < DIM), 0.0)
            value = tl.load(values + slot, held[:, None] & (dim < DIM), 0.0)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
            age = position[:, None] - seen[None, :]
            scores = tl.where((age >= 0) & (age < window), scores, float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
            top, total = new_top, total * decay + tl.sum(weights, 1)
            mixed = tl.dot(
                weights.to(value.dtype), value, mixed * decay[:, None], input_precision="ieee"
            )

        part = head * SPLITS + split
        tl.store(partials + part[:, None] * DIM + dim, mixed, real[:, None] & (dim < DIM))
        tl.store(statistics + 2 * part, top, real)
        tl.store(statistics + 2 * part + 1, total, real)


@triton.jit(do_not_specialize_on_alignment=["positions"])
def merge_kernel(
    partials,
    statistics,
    positions,
    out,  # [rows, heads, DIM]
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None, None]
    split, dim = tl.arange(0, SPLITS)[None, :, None], tl.arange(0, DIM_BLOCK)[None, None, :]
    part = (row * HEADS + head) * SPLITS + split
    written = (head < HEADS) & (split * KEYS <= tl.load(positions + row))
    await_inputs(OVERLAP)
    top = tl.load(statistics + 2 * part, written, -1e30)
    total = tl.load(statistics + 2 * part + 1, written, 0.0)
    mixed = tl.load(partials + part * DIM + dim, written & (dim < DIM), 0.0)
    weight = tl.exp2(top - tl.max(top, 1, keep_dims=True))
    total = tl.sum(total * weight, 1, keep_dims=True)
    result = tl.sum(mixed * weight, 1, keep_dims=True) / tl.where(total == 0, 1.0, total)
    tl.store(out + (row * HEADS + head) * DIM + dim, result, (head < HEADS) & (dim < DIM))
