"""The gain in goodput: the arms are compared at equal batch size, and each size is then weighed
by what the load makes of it. Bounds come from a jackknife that leaves out one pair at a time.

Blocks that know no levels are all at one, and the gain is then the ratio of their sums.
"""

import math

import numpy as np
from numpy.typing import NDArray

from specrelease_api.blocks import PodDemand, requests_at
from specrelease_api.findings import GainAtLoad, Interval
from specrelease_evidence.intervals import as_percent
from specrelease_evidence.table import Array, Table

# A level borrows from its neighbours, and one that an arm never met takes after the nearest.
_KINSHIP = 0.2
_LEAST_PAIRS = 3
_REFINEMENTS = 3
_BAND_ALPHA = 0.025
# The load was met somewhere between the two arms. Where makes a difference only if the change
# differs much by level, and the bounds then allow for anything from none of the way to half.
_SPECULATED_SHARES = (0, 0.25, 0.5)


def gain(table: Table, alpha: float, demand: PodDemand | None = None) -> Interval | None:
    """Under `demand`, or else under the load that came with the pairs."""
    table = _widened(table, demand)
    if (changes := _changes(table)) is None:
        return None
    weights, seen = _weights(table, demand), _seen(table)
    # Where it was not measured, speculation may do as it did nearby, or nothing.
    worst, best = (np.where(seen, changes, it(changes, 0)) for it in (np.minimum, np.maximum))
    likely = _in_smaller_batches(changes, weights, 1 - _SPECULATED_SHARES[1])
    best = np.maximum(best, _in_smaller_batches(changes, weights, 1))
    least, middle, most = (
        as_percent(*_jackknife(_weighed(weights, *case)), len(table) - 1, alpha)
        for case in zip((worst, likely, best), _SPECULATED_SHARES, strict=True)
    )
    return middle.replace(lower=least.lower, upper=most.upper)


def unseen_share(table: Table, demand: PodDemand) -> float:
    """How much of the demand is at sizes of batch that too few pairs have met."""
    table = _widened(table, demand)
    weights = _weights(table, demand)[0]
    return float(weights @ ~_seen(table) / weights.sum())


def usual_batch(table: Table) -> float:
    """The mean size of batch, with each weighed as it is in the gain."""
    weights = table.weights.sum(axis=0)
    sizes = [requests_at(level) for level in range(len(weights))]
    return float(weights @ sizes / max(weights.sum(), 1e-9))


def curve(table: Table) -> tuple[GainAtLoad, ...] | None:
    """The change at each size of batch by itself, with a 95% band."""
    if not table.has_levels.all() or (changes := _changes(table)) is None:
        return None
    levels = np.flatnonzero(_pairs_at_each_level(table) >= _LEAST_PAIRS)
    return tuple(
        GainAtLoad(
            batch=round(requests_at(level)),
            gain=as_percent(*_jackknife(changes[:, level]), len(table) - 1, _BAND_ALPHA),
        )
        for level in levels.tolist()
    )


def log_ratios(table: Table) -> Array:
    """Each pair's own log of the gain, at the load that it met; NaN if its arms share no level."""
    with np.errstate(invalid="ignore", divide="ignore"):
        knock_on = table.weights.sum(axis=1) / table.demand
        return np.asarray(-np.log(_scaled_time(-at_equal_batch(table), knock_on)))


def at_equal_batch(table: Table) -> Array:
    """The same without the knock-on of shorter queues: how much less time a token takes."""
    precision, change = _compared(table.by_level)
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.asarray((precision * change).sum(axis=1) / precision.sum(axis=1))


def _changes(table: Table) -> Array | None:
    """[sample, level]: the log of the ratio of goodputs. See `_samples`."""
    precision, change = _compared(_samples(table.by_level))
    if len(table) < 2 or not precision.any(axis=1).all():
        return None
    levels = np.arange(precision.shape[1])
    kinship = _KINSHIP ** abs(levels[:, None] - levels)
    return np.asarray((precision * change) @ kinship / (precision @ kinship))


def _compared(sums: Array) -> tuple[Array, Array]:
    """Sums come before the ratio: a mean of ratios weighs a near-idle block like a busy one."""
    tokens, seconds = np.maximum(sums, 1e-9).swapaxes(0, 2)  # Each is [arm, sample, level].
    is_shared = sums.min(axis=(1, 2)) > 1e-6
    speculative, baseline = np.log(tokens / seconds)
    return is_shared / (1 / tokens).sum(axis=0), speculative - baseline


def _weighed(weights: Array, changes: Array, speculated_share: float) -> Array:
    """The log of request-seconds with speculation always off, over those with it always on."""
    knock_on = np.maximum(weights.sum(axis=1, keepdims=True), 1e-9)
    off, on = (
        (np.maximum(weights, 1e-12) * _scaled_time(way * changes, knock_on)).sum(axis=1)
        for way in (speculated_share, speculated_share - 1)
    )
    return np.asarray(np.log(off / on))


def _scaled_time(slowing: Array, knock_on: Array) -> Array:
    """The factor on request-seconds, for the log of one on rounds.

    A faster pod runs out of queue to shorten, as one server shared by all its requests does.
    """
    faster = np.exp(np.minimum(slowing, 0))
    relief = faster / (faster + knock_on * (1 - faster))
    return np.asarray(np.exp(knock_on * np.maximum(slowing, 0)) * relief)


def _in_smaller_batches(changes: Array, weights: Array, share: float) -> Array:
    """A faster pod meets the same load in smaller batches, where it may gain more.

    The lower bound never counts on that: a smaller batch may only mean another tenant.
    """
    sizes = np.array([requests_at(level) for level in range(changes.shape[1])])
    shrinking, found = share * weights.sum(axis=1, keepdims=True), changes
    for _ in range(_REFINEMENTS):
        smaller = 1 + (sizes - 1) * np.exp(-shrinking * np.maximum(found, 0))
        found = np.array(
            [np.interp(at, sizes, it) for at, it in zip(smaller, changes, strict=True)]
        )
    return np.maximum(found, changes)


def _weights(table: Table, demand: PodDemand | None) -> Array:
    if demand is None:
        seconds = np.maximum(_samples(table.demand), 1e-9)
        return np.asarray(_samples(table.weights) / seconds[:, None])
    weights = [demand.weights.get(level, 0) for level in range(table.weights.shape[1])]
    return np.asarray(np.array([weights]) / demand.request_seconds)


def _widened(table: Table, demand: PodDemand | None) -> Table:
    return table.widened(1 + max(demand.weights, default=0)) if demand else table


def _pairs_at_each_level(table: Table) -> Array:
    """In the arm that has fewer."""
    return np.asarray((table.by_level[:, :, 0] > 0).sum(axis=0).min(axis=0))


def _seen(table: Table) -> NDArray[np.bool_]:
    """The levels that are next to, or at, one that each arm met often enough."""
    often = _pairs_at_each_level(table) >= min(_LEAST_PAIRS, len(table))
    return np.convolve(often, [1, 1, 1])[1:-1] > 0


def _samples(rows: Array) -> Array:
    """The sum of all pairs, and then that without each in turn."""
    total = rows.sum(axis=0, keepdims=True)
    return np.concatenate([total, total - rows])


def _jackknife(samples: Array) -> tuple[float, float]:
    """An estimate and its standard error."""
    return float(samples[0]), math.sqrt((len(samples) - 2) * samples[1:].var())
