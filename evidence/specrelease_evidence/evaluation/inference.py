"""The paired block bootstrap, Holm's correction and alpha spending.

The unit is the block: one set of requests, played under each policy in balanced random order. An
effect is the ratio of the policies' pooled measures.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from math import ceil, e, exp, log, log1p, sqrt

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri, stdtr, stdtrit

Array = NDArray[np.float64]
ValueBlocks = Sequence[Sequence[float]]
Statistic = Callable[[Array], Array]
"""From how often each draw holds each block, [draw, block], to each draw's value, [draw]."""

_DRAWS = 500
_VALUES_AT_ONCE = 1 << 21


@dataclass(frozen=True)
class Effect:
    """A candidate's difference from the baseline: of logarithms if it is relative."""

    difference: float
    error: float
    blocks: int
    relative: bool

    @property
    def percent(self) -> float:
        return self._percent(self.difference)

    def interval(self, alpha: float) -> tuple[float, float]:
        """Each bound is wrong with a probability of `alpha`."""
        reach = -float(stdtrit(self.blocks - 1, alpha)) * self.error
        return self._percent(self.difference - reach), self._percent(self.difference + reach)

    def p_value(self, margin_percent: float, *, above: bool) -> float:
        """For the claim that the effect is above the margin, or below it."""
        margin = log1p(margin_percent / 100) if self.relative else margin_percent / 100
        beyond = (self.difference - margin) * (1 if above else -1)
        if self.error < 1e-12:
            return float(beyond <= 1e-12)
        return float(stdtr(self.blocks - 1, -beyond / self.error))

    def _percent(self, value: float) -> float:
        return 100 * (exp(min(value, 20)) - 1 if self.relative else value)


def ratio_of_sums(numerators: Sequence[float], denominators: Sequence[float]) -> Statistic:
    return lambda weights: (weights @ np.array(numerators)) / (weights @ np.array(denominators))


def pooled_quantile(blocks: ValueBlocks, quantile: float) -> Statistic:
    values = np.concatenate([np.array(block, dtype=np.float64) for block in blocks])
    order = values.argsort()
    owners = np.repeat(np.arange(len(blocks)), [len(block) for block in blocks])[order]

    def of(weights: Array) -> Array:
        cumulative = weights[:, owners].cumsum(axis=1)
        place = (cumulative >= quantile * cumulative[:, -1:] - 1e-9).argmax(axis=1)
        return np.where(cumulative[:, -1] > 0, values[order[place]], np.nan)

    def in_pieces(weights: Array) -> Array:
        if not len(values):
            return np.full(len(weights), np.nan)
        pieces = np.array_split(weights, 1 + len(weights) * len(values) // _VALUES_AT_ONCE)
        return np.concatenate([of(piece) for piece in pieces])

    return in_pieces


def paired_bootstrap(
    candidate: Statistic, baseline: Statistic, blocks: int, *, relative: bool = True
) -> Effect | None:
    """Both arms are given the same draws of whole blocks.

    The draws give a standard error, and the bounds are Student's: their own percentiles are too
    narrow on tens of blocks. They are seeded, which keeps a verdict a function of its evidence.
    """
    if blocks < 2:
        return None
    weights = _weights(blocks)
    with np.errstate(all="ignore"):
        ours, theirs = candidate(weights), baseline(weights)
        differences = np.log(ours / theirs) if relative else ours - theirs
    finite = np.isfinite(differences)
    if not finite[0] or finite.mean() < 0.99:
        return None
    error = differences[1:][finite[1:]].std() * sqrt(blocks / (blocks - 1))
    return Effect(float(differences[0]), float(error), blocks, relative)


def tail_effect(candidate: ValueBlocks, baseline: ValueBlocks, quantile: float) -> Effect | None:
    """A far quantile is often set by a block or two, and no draw shows a worse one than those.

    So the error is at least that of a mean over as many blocks as hold the tail. Without this
    floor, a bound that should be wrong 2.5% of the time is wrong 8% of the time under bursts.
    """
    arms = (candidate, baseline)
    ours, theirs = (pooled_quantile(arm, quantile) for arm in arms)
    effect = paired_bootstrap(ours, theirs, len(baseline))
    timed = [(a, b) for a, b in zip(*arms, strict=True) if a and b]
    if effect is None or len(timed) < 2:
        return None
    spread = np.std([log(_rank(a, quantile) / _rank(b, quantile)) for a, b in timed], ddof=1)
    holders = min(_blocks_in_tail(arm, quantile) for arm in arms)
    return replace(effect, error=max(effect.error, float(spread) / sqrt(holders)))


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted, so that rejecting all at or below alpha errs at all with a probability of alpha."""
    adjusted, highest = [1.0] * len(p_values), 0.0
    for rank, place in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, (len(p_values) - rank) * p_values[place])
        adjusted[place] = min(highest, 1.0)
    return adjusted


def spend(alpha: float, looks: Sequence[int], spending: str) -> list[float]:
    """Each look's share, by Lan and DeMets's functions. The shares add up to alpha."""

    def by(fraction: float) -> float:
        if spending == "pocock":
            return alpha * log(1 + (e - 1) * fraction)
        return 2 * float(ndtr(ndtri(alpha / 2) / sqrt(fraction)))

    return [b - a for a, b in pairwise([0.0, *(by(look / looks[-1]) for look in looks)])]


@lru_cache(maxsize=8)
def _weights(blocks: int) -> Array:
    """The sample itself, and then the draws."""
    draws = np.random.default_rng(0).multinomial(blocks, [1 / blocks] * blocks, _DRAWS)
    return np.vstack([np.ones(blocks), draws])


def _rank(values: Sequence[float], quantile: float) -> float:
    return sorted(values)[ceil(quantile * len(values) - 1e-9) - 1]


def _blocks_in_tail(blocks: ValueBlocks, quantile: float) -> float:
    """Kish's effective number, in which a block that holds most of the tail counts as about one."""
    edge = _rank([value for block in blocks for value in block], quantile)
    counts = [sum(value >= edge for value in block) for block in blocks]
    return sum(counts) ** 2 / sum(count**2 for count in counts)
