# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""From logits to commits: Gumbel-max, log-softmax, and accept-and-synchronise.

None is specialised on its arguments, so each compiles once and sums in one order.
"""

import triton
import triton.language as tl

from specrelease_runtime.kernels import noise

_INCREMENT = tl.constexpr(noise.INCREMENT)
_FIRST_MULTIPLIER = tl.constexpr(noise.FIRST_MULTIPLIER)
_SECOND_MULTIPLIER = tl.constexpr(noise.SECOND_MULTIPLIER)
_NO_TOKEN = tl.constexpr(noise.NO_TOKEN)


@triton.jit
def _noise_bits(key, token):
    z = key.to(tl.uint64, bitcast=True) + (token + 1).to(tl.uint64) * _INCREMENT
    z = (z ^ (z >> 30)) * _FIRST_MULTIPLIER
    z = (z ^ (z >> 27)) * _SECOND_MULTIPLIER
    return ((z ^ (z >> 31)) >> 12).to(tl.int64)


@triton.jit(do_not_specialize=["count"])
def noise_kernel(key, out, count, BLOCK: tl.constexpr):
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + token, _noise_bits(tl.load(key), token), token < count)


@triton.jit(do_not_specialize=["stride", "width"], do_not_specialize_on_alignment=["logits"])
def perturb_kernel(
    logits,
    draws,  # [rows, 2] int64: the noise key, and the bits of the fp64 temperature
    scores,  # [rows, blocks] the best of each block
    winners,  # [rows, blocks] its token
    stride,
    width,
    BLOCK: tl.constexpr,
):
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token = block * BLOCK + tl.arange(0, BLOCK)
    score = tl.load(logits + row * stride + token, token < width, float("-inf")).to(tl.float64)
    temperature = tl.load(draws + 2 * row + 1).to(tl.float64, bitcast=True)
    if temperature > 0:
        bits = _noise_bits(tl.load(draws + 2 * row), token)
        score -= temperature * tl.log(-tl.log((bits.to(tl.float64) + 0.5) * 2.0**-52))
    score = tl.where(score == score, score, float("-inf"))
    best = tl.max(score)
    tl.store(scores + row * tl.num_programs(1) + block, best)
    tl.store(winners + row * tl.num_programs(1) + block, _first_with(best, score, token))


@triton.jit(do_not_specialize=["blocks"])
def pick_kernel(scores, winners, tokens, blocks, BLOCK: tl.constexpr):
    row, block = tl.program_id(0), tl.arange(0, BLOCK)
    score = tl.load(scores + row * blocks + block, block < blocks, float("-inf"))
    best = tl.max(score)
    token = _first_with(best, score, tl.load(winners + row * blocks + block, block < blocks, 0))
    tl.store(tokens + row, tl.where(best == float("-inf"), _NO_TOKEN, token))


@triton.jit
def _first_with(best, score, token):
    return tl.min(tl.where(score == best, token, 2**31 - 1))


@triton.jit(do_not_specialize=["stride", "width"], do_not_specialize_on_alignment=["logits"])
def log_softmax_kernel(logits, out, stride, width, BLOCK: tl.constexpr):
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    logits += row * stride
    tops = tl.full((BLOCK,), float("-inf"), tl.float32)
    for first in range(0, width, BLOCK):
        tops = tl.maximum(tops, tl.load(logits + first + lane, first + lane < width, float("-inf")))
    top = tl.max(tops)
    sums = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, width, BLOCK):
        sums += tl.exp(tl.load(logits + first + lane, first + lane < width, float("-inf")) - top)
    total = tl.log(tl.sum(sums))
    for first in range(0, width, BLOCK):
        real = first + lane < width
        result = tl.load(logits + first + lane, real) - top - total
        tl.store(out + row * width + first + lane, result, real)


@triton.jit(
    do_not_specialize=["unread_count", "width"],
    do_not_specialize_on_alignment=["samples", "unread"],
)
def accept_kernel(
    samples,
    unread,  # What negative drafts stand for.
    unread_count,
    plan,  # Six numbers for each branch, then each branch's drafts and stop tokens.
    out,  # For each branch: accepted, frontier, KV length, stopped, `width` tokens, `width` drafts
    width,
    BLOCK: tl.constexpr,
):
    header, out = plan + 6 * tl.program_id(0), out + tl.program_id(0) * (4 + 2 * width)
    samples, drafts = samples + tl.load(header), plan + tl.load(header + 1)
    depth, stop_count = tl.load(header + 2), tl.load(header + 3)
    budget, kv_length = tl.load(header + 4), tl.load(header + 5)
    at = tl.arange(0, BLOCK)
    token = tl.load(samples + at, at <= depth, 0).to(tl.int32)
    draft = tl.load(drafts + at, at < depth, 0)
    stands_in = draft < 0
    draft = tl.where(stands_in, tl.load(unread + unread_count + draft, stands_in, 0), draft)
    frontier = (at >= depth) | (token != draft)
    stops = at < 0
    for index in range(stop_count):
        stops |= token == tl.load(drafts + depth + index)
    last = tl.min(tl.where(frontier | stops | (at + 1 == budget), at, BLOCK))
    emits_frontier = tl.max((frontier & (at == last)).to(tl.int32))
    accepted = last + 1 - emits_frontier
    tl.store(out, accepted)
    tl.store(out + 1, emits_frontier)
    tl.store(out + 2, kv_length + accepted)
    tl.store(out + 3, tl.max((stops & (at == last)).to(tl.int32)))
    tl.store(out + 4 + at, token, at <= last)
    tl.store(out + 4 + width + at, draft.to(tl.int32), at < depth)
