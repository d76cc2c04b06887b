"""Confidence bounds whose unit is the pair of blocks, never the token or the request."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, stdtrit

from specrelease_api.blocks import Histogram, Pair, seconds_of
from specrelease_api.status import Interval

_BOOTSTRAP_DRAWS = 1000
_LARGEST_LOG_RATIO = 10.0

Array = NDArray[np.float64]


def gain(pairs: Sequence[Pair], alpha: float) -> Interval | None:
    """The ratio of the arms' goodputs, with a leave-one-pair-out jackknife bound.

    Sums come before the ratio. A mean of each pair's own ratio weighs a near-idle block like a
    busy one, and under bursts it shows gains that are not there.
    """
    rows = np.array(
        [
            (s.tokens, s.request_seconds, b.tokens, b.request_seconds)
            for s, b in ((pair.speculative, pair.baseline) for pair in pairs)
        ],
        dtype=np.float64,
    )
    count = len(rows)
    if count < 2 or (rows.sum(axis=0) - rows).min() <= 0:
        return None
    signs = np.array([1.0, -1.0, -1.0, 1.0])
    estimate = np.log(rows.sum(axis=0)) @ signs
    left_out = np.log(rows.sum(axis=0) - rows) @ signs
    error = np.sqrt((count - 1) * left_out.var())
    return _as_percent(estimate, error, count, alpha)


def quantile_change(
    arms: Sequence[tuple[Histogram, Histogram]], quantile: float, alpha: float
) -> Interval | None:
    """The ratio of the pooled (speculative, baseline) histograms' quantiles.

    The jackknife fails for quantiles, so the error comes from a bootstrap over pairs. It is
    seeded, which keeps a verdict a function of its evidence.
    """
    buckets = sorted({bucket for arm in arms for histogram in arm for bucket in histogram})
    counts = np.array(
        [[[histogram.get(bucket, 0) for bucket in buckets] for histogram in arm] for arm in arms],
        dtype=np.float64,
    )  # [pair, arm, bucket]
    count = len(arms)
    least_samples = 2 / (1 - quantile)
    if count < 2 or not buckets or counts.sum(axis=(0, 2)).min() < least_samples - 1e-9:
        return None
    log_seconds = np.log([seconds_of(bucket) for bucket in buckets])

    def log_ratios(weights: Array) -> Array:
        cumulative = np.einsum("dp,pab->dab", weights, counts).cumsum(axis=2)
        index = (cumulative >= quantile * cumulative[..., -1:]).argmax(axis=2)
        return np.asarray(log_seconds[index[:, 0]] - log_seconds[index[:, 1]])

    draws = np.random.default_rng(0).multinomial(count, [1 / count] * count, _BOOTSTRAP_DRAWS)
    error = log_ratios(draws.astype(np.float64)).std() * np.sqrt(count / (count - 1))
    return _as_percent(log_ratios(np.ones((1, count)))[0], error, count, alpha)


def least_rate_increase(tested: tuple[int, int], base: tuple[int, int], alpha: float) -> float:
    """A lower bound, in points, on how far one (events, trials) rate is above another."""
    events, trials = tested
    base_events, base_trials = base
    low = betaincinv(events, max(trials - events, 0) + 1, alpha / 2) if events else 0.0
    if base_events >= base_trials:
        return 100 * (float(low) - 1)
    high = betaincinv(base_events + 1, base_trials - base_events, 1 - alpha / 2)
    return 100 * float(low - high)


def _as_percent(log_ratio: float, error: float, count: int, alpha: float) -> Interval:
    reach = float(stdtrit(count - 1, 1 - alpha)) * error
    estimate, lower, upper = (
        round(100 * float(np.expm1(min(value, _LARGEST_LOG_RATIO))), 2)
        for value in (log_ratio, log_ratio - reach, log_ratio + reach)
    )
    return Interval(estimate=estimate, lower=lower, upper=upper)
