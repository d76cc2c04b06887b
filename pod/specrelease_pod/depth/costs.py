"""What a round will cost: the profile's surface, corrected by the rounds that this pod has run.

A busy machine slows every depth alike, which changes no choice. So the pace is kept apart from
the cost of a draft row, which is learnt only by comparing each round with the one before it.
"""

import math
import statistics
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

from specrelease_pod.depth.profile import Curve, Surface
from specrelease_pod.depth.signals import Utility

_EXACT_BATCHES = 4
_BUCKET_GROWTH = 1.4
_CONTEXT_STEP = 32
_WINDOW = 64
_DEVIATIONS = 0.675  # The upper quartile.
# A profile's cost of a draft may be off by this share of itself and of a round at K=0.
_DOUBT_OF_DRAFT, _DOUBT_OF_ROUND = 0.12, 0.02
_DOUBT_REGAINED = 0.0005
_LEAST_NOISE = 0.02
_OUTLIER = 2.5
_PROPOSER_ROUNDS = 200


class Timing(NamedTuple):
    """One published round."""

    batch: int
    context: int
    depth: int
    drafts: int
    """The rows that were verified, of the `batch * depth` that were asked for."""
    tokens: int
    seconds: float
    propose_seconds: float
    steady: bool
    """False if it also read prompts, so that the target's time says nothing of its shape."""


@cache
def bucket_of(batch: int) -> int:
    if batch <= _EXACT_BATCHES:
        return batch
    return _EXACT_BATCHES + math.ceil(math.log(batch / _EXACT_BATCHES, _BUCKET_GROWTH))


@dataclass(slots=True)
class _Correction:
    """What a draft for every request adds to the profile's time, in rounds at K=0."""

    prior_variance: float
    variance: float
    mean: float = 0.0


@dataclass(frozen=True, slots=True)
class Estimate:
    """Round times at one shape. `drafts` is the mean for a request."""

    curve: Curve
    pace: float
    proposer: float
    correction: float
    doubt: float

    @property
    def max_depth(self) -> int:
        return len(self.curve.target) - 1

    def seconds(self, depth: int, drafts: float) -> float:
        return self._seconds(depth, drafts, self.correction)

    def upper(self, depth: int, drafts: float) -> float:
        return self._seconds(depth, drafts, self.correction + self.doubt) * self.curve.spread

    def _seconds(self, depth: int, drafts: float, correction: float) -> float:
        curve = self.curve
        plain, drafts = curve.target[0], drafts if curve.has_stages else depth
        target = max(curve.target_at(drafts) + correction * drafts * plain, plain)
        return self.pace * (target + self.proposer * curve.propose[depth])


class Costs:
    def __init__(self, surface: Surface) -> None:
        self.surface = surface
        self.drift: float | None = None
        self.utility: Utility | None = None
        self._curve = lru_cache(1024)(surface.curve)
        self._corrections: dict[int, _Correction] = {}
        self._pace = 1.0
        self._noise = 0.05
        self._proposer = 1.0
        self._last: tuple[int, float, float, float] | None = None
        self._excess: deque[float] = deque(maxlen=_WINDOW)
        self._gains: deque[tuple[float, float]] = deque(maxlen=2 * _WINDOW)

    def supports(self, batch: int, context: int) -> bool:
        """A round that only reads prompts has a batch of 0, and no profile covers it."""
        longest = self.surface.longest_context(batch)
        return longest > 0 and context <= longest

    def estimate(self, batch: int, context: int) -> Estimate:
        curve = self._curve(batch, context - context % _CONTEXT_STEP)
        correction = self._correction(batch, curve)
        doubt = _DEVIATIONS * math.sqrt(correction.variance)
        return Estimate(curve, self._pace, self._proposer, correction.mean, doubt)

    def observe(self, timings: Iterable[Timing]) -> None:
        for timing in timings:
            self._learn(timing)
        self.drift = statistics.median(self._excess) if len(self._excess) == _WINDOW else None
        self.utility = self._utility()

    def _utility(self) -> Utility | None:
        if (count := len(self._gains)) < _WINDOW:
            return None
        spent = sum(cost for _, cost in self._gains)
        mean = sum(tokens for tokens, _ in self._gains) / spent
        squares = sum((tokens - mean * cost) ** 2 for tokens, cost in self._gains)
        error = 2 * math.sqrt(squares * count / (count - 1)) / spent
        return Utility(mean, mean - error, mean + error)

    def _learn(self, timing: Timing) -> None:
        batch, context, depth, drafts, tokens, seconds, propose_seconds, steady = timing
        if not self.supports(batch, context):
            return
        curve = self._curve(batch, context - context % _CONTEXT_STEP)
        if depth >= len(curve.target):
            return
        # Reading new requests' prompts is part of what the proposer costs, so every round counts.
        if depth and (expected := self._pace * curve.propose[depth]):
            self._proposer += (propose_seconds / expected - self._proposer) / _PROPOSER_ROUNDS
        if not steady:
            return
        if not curve.has_stages:
            drafts, propose_seconds = batch * depth, 0.0
        each, plain = drafts / batch, curve.target[0]
        profiled = curve.target_at(each)
        took = max(seconds - propose_seconds, 1e-9) / plain
        cost = self._compare(batch, curve, each, profiled / plain, took)
        self._pace += (min(took / cost, 2 * self._pace) - self._pace) / 8
        self._excess.append(seconds / ((profiled + curve.propose[depth]) * curve.spread))
        if depth:
            self._gains.append((tokens / batch, cost + propose_seconds / (self._pace * plain)))

    def _compare(self, batch: int, curve: Curve, each: float, shape: float, took: float) -> float:
        """One step of a Kalman filter. Returns the target's expected time, in rounds at K=0."""
        correction = self._correction(batch, curve)
        cost = max(shape + correction.mean * each, 0.5)
        bucket = bucket_of(batch)
        last, self._last = self._last, (bucket, each, shape, took)
        if last is None or last[0] != bucket:
            return cost
        _, each_before, shape_before, took_before = last
        cost_before = max(shape_before + correction.mean * each_before, 0.5)
        surprise = math.log(took / took_before * cost_before / cost)
        lever = each / cost - each_before / cost_before
        correction.variance += (correction.prior_variance - correction.variance) * _DOUBT_REGAINED
        variance = lever * lever * correction.variance + self._noise**2
        # One round that the machine stalled must not condemn its depth.
        limit = _OUTLIER * math.sqrt(variance)
        surprise = max(-limit, min(surprise, limit))
        self._noise = max(self._noise + (1.25 * abs(surprise) - self._noise) / 16, _LEAST_NOISE)
        gain = correction.variance * lever / variance
        correction.mean += gain * surprise
        correction.variance *= 1 - gain * lever
        return cost

    def _correction(self, batch: int, curve: Curve) -> _Correction:
        if (known := self._corrections.get(bucket := bucket_of(batch))) is None:
            draft = (curve.target[-1] / curve.target[0] - 1) / (len(curve.target) - 1)
            variance = (_DOUBT_OF_DRAFT * draft + _DOUBT_OF_ROUND) ** 2
            known = self._corrections[bucket] = _Correction(variance, variance)
        return known
