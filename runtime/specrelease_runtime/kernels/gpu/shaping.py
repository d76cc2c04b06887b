# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The filters and the rejection verifier. A program rewrites one row of logits in place.

Neither is specialised on its arguments, so each compiles once and sums in one order.
"""

import triton
import triton.language as tl

_INFINITY = tl.constexpr(float("inf"))


@triton.jit(do_not_specialize=["stride", "width"], do_not_specialize_on_alignment=["logits"])
def filter_kernel(
    logits,
    filters,  # [programs, 5] fp64: the row, temperature, top-k, top-p, and min-p's reach
    stride,
    width,
    BLOCK: tl.constexpr,
):
    filters += 5 * tl.program_id(0)
    row = logits + tl.load(filters).to(tl.int64) * stride
    temperature = _temperature(filters + 1)
    top_k, top_p = tl.load(filters + 2).to(tl.float32), tl.load(filters + 3).to(tl.float32)
    floor, top = _extremes(row, width, BLOCK)
    if tl.abs(top) == _INFINITY:
        return
    if (top_k > 0) & (top_k < width):
        floor = _highest_floor(row, width, floor, top, None, top_k, BLOCK)
    if top_p < 1:
        total, _, _ = _weigh(row, width, floor, top, temperature, BLOCK)
        floor = _highest_floor(row, width, floor, top, temperature, top_p * total, BLOCK)
    floor = tl.maximum(floor, top - tl.load(filters + 4).to(tl.float32))
    for first in range(0, width, BLOCK):
        token, logit = _load(row, first, width, BLOCK)
        tl.store(row + token, -_INFINITY, (token < width) & (logit < floor))


@triton.jit(do_not_specialize=["stride", "width"], do_not_specialize_on_alignment=["logits"])
def rejection_kernel(
    logits,
    trials,  # [programs, 4] fp64: the row, temperature, uniform, and line of `proposed` or -1
    drafts,  # [programs]
    proposed,  # [lines, width] probabilities
    stride,
    width,
    BLOCK: tl.constexpr,
):
    trials += 4 * tl.program_id(0)
    row = logits + tl.load(trials).to(tl.int64) * stride
    temperature, line = _temperature(trials + 1), tl.load(trials + 3).to(tl.int64)
    draft = tl.load(drafts + tl.program_id(0))
    draft_logit = tl.load(row + draft)
    floor, top = _extremes(row, width, BLOCK)
    if tl.abs(top) == _INFINITY:
        return
    total, _, _ = _weigh(row, width, floor, top, temperature, BLOCK)
    wanted = tl.exp((draft_logit - top) / temperature) / total
    offered = _offered(proposed, line, width, draft, draft)
    accepted = (offered > 0) & (tl.load(trials + 2) * offered < wanted)
    if not accepted:
        most = tl.zeros((BLOCK,), tl.float32)
        for first in range(0, width, BLOCK):
            token, logit = _load(row, first, width, BLOCK)
            share = tl.exp((logit - top) / temperature) / total
            residual = tl.maximum(share - _offered(proposed, line, width, token, draft), 0.0)
            most = tl.maximum(most, residual)
            tl.store(row + token, tl.log(residual), token < width)
        accepted = tl.max(most) == 0
    if accepted:
        for first in range(0, width, BLOCK):
            token = first + tl.arange(0, BLOCK)
            tl.store(row + token, tl.where(token == draft, 0.0, -_INFINITY), token < width)


@triton.jit
def _offered(proposed, line, width, token, draft):
    """A draft model that gave NaN offered nothing, so the target's own distribution is left."""
    if line < 0:
        share = (token == draft).to(tl.float32)
    else:
        share = tl.load(proposed + line * width + token, token < width, 0.0)
    return tl.where(share == share, share, 0.0)


@triton.jit
def _highest_floor(row, width, low, top, temperature, weight, BLOCK: tl.constexpr):
    """The highest logit from which the row has this much weight, by bisection and with no sort."""
    high = top
    while low < high:
        middle = low / 2 + high / 2
        middle = tl.where((low < middle) & (middle < high), middle, high)
        found, below, above = _weigh(row, width, middle, top, temperature, BLOCK)
        low, high = tl.where(found >= weight, above, low), tl.where(found >= weight, high, below)
    return low


@triton.jit
def _weigh(row, width, floor, top, temperature, BLOCK: tl.constexpr):
    """The weight from `floor` up, and the logits next to it. With no temperature, the count."""
    weights = tl.zeros((BLOCK,), tl.float32)
    below, above = weights - _INFINITY, weights + _INFINITY
    for first in range(0, width, BLOCK):
        _, logit = _load(row, first, width, BLOCK)
        kept = logit >= floor
        if temperature is None:
            weights += kept.to(tl.float32)
        else:
            weights += tl.where(kept, tl.exp((logit - top) / temperature), 0.0)
        below = tl.where(kept, below, tl.maximum(below, logit))
        above = tl.where(kept, tl.minimum(above, logit), above)
    return tl.sum(weights), tl.max(below), tl.min(above)


@triton.jit
def _extremes(row, width, BLOCK: tl.constexpr):
    """The least logit that is not masked, and the largest."""
    least = tl.full((BLOCK,), _INFINITY, tl.float32)
    most = -least
    for first in range(0, width, BLOCK):
        _, logit = _load(row, first, width, BLOCK)
        least = tl.where(logit > -_INFINITY, tl.minimum(least, logit), least)
        most = tl.maximum(most, logit)
    return tl.min(least), tl.max(most)


@triton.jit
def _load(row, first, width, BLOCK: tl.constexpr):
    token = first + tl.arange(0, BLOCK)
    logit = tl.load(row + token, token < width, -_INFINITY)
    return token, tl.where(logit == logit, logit, -_INFINITY)


@triton.jit
def _temperature(at):
    return tl.maximum(tl.load(at).to(tl.float32), 1e-37)
