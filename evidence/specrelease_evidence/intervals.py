"""Confidence bounds whose unit is the pair of blocks, never the token or the request."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, stdtrit

from specrelease_api.blocks import BUCKET_GROWTH, Moments
from specrelease_api.findings import Interval
from specrelease_evidence.table import Array, Table

LEAST_SAMPLES = 10
_BOOTSTRAP_DRAWS = 500
_LARGEST_LOG_RATIO = 10.0


def gain(table: Table, alpha: float) -> Interval | None:
    """The ratio of the arms' goodputs, with a leave-one-pair-out jackknife bound.

    Sums come before the ratio. A mean of each pair's own ratio weighs a near-idle block like a
    busy one, and under bursts it shows gains that are not there.
    """
    rows, count = np.hstack([table.tokens, table.request_seconds]), len(table)
    sums = rows.sum(axis=0)
    if count < 2 or (sums - rows).min() <= 0:
        return None
    signs = np.array([1.0, -1.0, -1.0, 1.0])
    error = np.sqrt((count - 1) * (np.log(sums - rows) @ signs).var())
    return _as_percent(np.log(sums) @ signs, error, count - 1, alpha)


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
    return _as_percent(step * estimate, error, count - 1, alpha)


def matched_samples(strata: Sequence[tuple[Moments, Moments]]) -> int:
    return sum(min(a.count, b.count) for a, b in strata if min(a.count, b.count) > 1)


def stratified_change(strata: Sequence[tuple[Moments, Moments]], alpha: float) -> Interval | None:
    """The change from the second side to the first, from logs sampled within each stratum."""
    if (samples := matched_samples(strata)) < LEAST_SAMPLES:
        return None
    usable = [(a, b) for a, b in strata if min(a.count, b.count) > 1]
    weights = np.array([min(a.count, b.count) / samples for a, b in usable])
    changes = np.array([a.mean - b.mean for a, b in usable])
    variances = np.array([a.variance / a.count + b.variance / b.count for a, b in usable])
    error = math.sqrt(weights**2 @ variances)
    return _as_percent(float(weights @ changes), error, samples - len(usable), alpha)


def least_rate_increase(tested: tuple[int, int], base: tuple[int, int], alpha: float) -> float:
    """A lower bound, in points, on how far one (events, trials) rate is above another."""
    events, trials = tested
    base_events, base_trials = base
    low = betaincinv(events, max(trials - events, 0) + 1, alpha / 2) if events else 0.0
    if base_events >= base_trials:
        return 100 * (float(low) - 1)
    high = betaincinv(base_events + 1, base_trials - base_events, 1 - alpha / 2)
    return 100 * float(low - high)


@functools.lru_cache(maxsize=256)
def critical_value(degrees_of_freedom: int, alpha: float) -> float:
    return float(stdtrit(degrees_of_freedom, 1 - alpha))


@functools.lru_cache(maxsize=16)
def _draws(count: int) -> NDArray[np.float32]:
    """How often each draw takes each pair."""
    chances = np.full(count, 1 / count)
    return np.random.default_rng(0).multinomial(count, chances, _BOOTSTRAP_DRAWS).astype(np.float32)


def _as_percent(log_ratio: float, error: float, degrees_of_freedom: int, alpha: float) -> Interval:
    reach = critical_value(degrees_of_freedom, alpha) * error
    estimate, lower, upper = (
        round(100 * math.expm1(min(value, _LARGEST_LOG_RATIO)), 2)
        for value in (log_ratio, log_ratio - reach, log_ratio + reach)
    )
    return Interval(estimate=estimate, lower=lower, upper=upper)
