"""Confidence bounds whose unit is the pair of blocks, never the token or the request."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, stdtrit

from specrelease_api.blocks import BUCKET_GROWTH, Moments
from specrelease_api.findings import Interval
from specrelease_evidence.table import Array

LEAST_SAMPLES = 10
_BOOTSTRAP_DRAWS = 500
_LARGEST_LOG_RATIO = 10.0


def quantile_change(counts: Array, quantile: float, alpha: float) -> Interval | None:
    """The ratio of the arms' quantiles, from histograms [pair, arm, bucket] pooled over pairs.

    The jackknife fails for quantiles, so the error comes from a bootstrap over pairs. It is
    seeded, which keeps a verdict a function of its evidence.
    """
    count, cumulative = len(counts), counts.cumsum(axis=2)
    totals = cumulative[..., -1:]
    if count < 2 or totals.sum(axis=0).min() < 2 / (1 - quantile) - 1e-9:
        return None
    # A quantile's bucket is the number of buckets whose pooled excess is negative.
    excess = (cumulative - quantile * totals).reshape(count, -1)  # [pair, arm and bucket]
    signs = np.repeat([1.0, -1.0], counts.shape[2])
    pooled = excess.sum(axis=0)
    estimate = (pooled < 0) @ signs
    # No draw changes the sign of a sum that is five standard errors from 0.
    disputed = pooled**2 < 25 * (np.einsum("pb,pb->b", excess, excess) - pooled**2 / count)
    drawn = (_draws(count) @ excess[:, disputed].astype(np.float32) < 0) @ signs[disputed]
    step = math.log(BUCKET_GROWTH)
    error = step * drawn.std() * math.sqrt(count / (count - 1))
    return as_percent(step * estimate, error, count - 1, alpha)


class Match(NamedTuple):
    """A stratum of ours, set against one of theirs."""

    ours: int
    theirs: int
    weight: float
    gap: float = 0
    """The change between like strata is the measured one plus anything from 0 to this."""


def usable_samples(strata: Mapping[int, Moments]) -> int:
    """A stratum's lone sample says nothing of their spread."""
    return sum(it.count for it in strata.values() if it.count > 1)


def matched_change(
    ours: Mapping[int, Moments],
    theirs: Mapping[int, Moments],
    matches: Sequence[Match],
    alpha: float,
) -> Interval | None:
    """The change from their side to ours, from logs sampled within strata, with Welch's bound."""
    if not matches or min(usable_samples(ours), usable_samples(theirs)) < LEAST_SAMPLES:
        return None
    weights = np.array([it.weight for it in matches]) / sum(it.weight for it in matches)
    change = float(weights @ [ours[it.ours].mean - theirs[it.theirs].mean for it in matches])
    sides = (
        _variance_of_mean(ours, [it.ours for it in matches], weights),
        _variance_of_mean(theirs, [it.theirs for it in matches], weights),
    )
    variance = sum(part for part, _ in sides)
    freedom = int(1 / sum((part / variance) ** 2 / degrees for part, degrees in sides))
    gaps = np.array([it.gap for it in matches])
    least, most = (
        as_percent(change + float(weights @ part), math.sqrt(variance), max(freedom, 1), alpha)
        for part in (gaps.clip(max=0), gaps.clip(min=0))
    )
    middle = as_percent(change + float(weights @ gaps) / 2, 0, 1, alpha)
    return middle.replace(lower=least.lower, upper=most.upper)


def _variance_of_mean(
    strata: Mapping[int, Moments], used: Sequence[int], weights: Array
) -> tuple[float, int]:
    """With its degrees of freedom. Strata share one spread, since some hold few samples."""
    degrees = sum(it.count - 1 for it in strata.values())
    spread = sum(it.variance * (it.count - 1) for it in strata.values() if it.count > 1) / degrees
    shares: defaultdict[int, float] = defaultdict(float)
    for stratum, weight in zip(used, weights.tolist(), strict=True):
        shares[stratum] += weight
    variance = spread * sum(share**2 / strata[it].count for it, share in shares.items())
    return max(variance, 1e-12), degrees


def least_mean(samples: Sequence[float], alpha: float) -> float:
    if (count := len(samples)) < 2:
        return -math.inf
    error = np.std(samples, ddof=1) / math.sqrt(count)
    return float(np.mean(samples) - critical_value(count - 1, alpha) * error)


def least_rate_increase(tested: tuple[int, int], base: tuple[int, int], alpha: float) -> float:
    """A lower bound, in points, on how far one (events, trials) rate is above another."""
    events, trials = tested
    low = betaincinv(events, max(trials - events, 0) + 1, alpha / 2) if events else 0.0
    return 100 * (float(low) - highest_rate(base, alpha / 2))


def highest_rate(counts: tuple[int, int], alpha: float) -> float:
    events, trials = counts
    return float(betaincinv(events + 1, trials - events, 1 - alpha)) if events < trials else 1.0


@functools.lru_cache(maxsize=256)
def critical_value(degrees_of_freedom: int, alpha: float) -> float:
    return float(stdtrit(degrees_of_freedom, 1 - alpha))


@functools.lru_cache(maxsize=16)
def _draws(count: int) -> NDArray[np.float32]:
    """How often each draw takes each pair."""
    chances = np.full(count, 1 / count)
    return np.random.default_rng(0).multinomial(count, chances, _BOOTSTRAP_DRAWS).astype(np.float32)


def as_percent(log_ratio: float, error: float, degrees_of_freedom: int, alpha: float) -> Interval:
    reach = critical_value(degrees_of_freedom, alpha) * error
    estimate, lower, upper = (
        round(100 * math.expm1(min(value, _LARGEST_LOG_RATIO)), 2)
        for value in (log_ratio, log_ratio - reach, log_ratio + reach)
    )
    return Interval(estimate=estimate, lower=lower, upper=upper)
