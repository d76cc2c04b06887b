"""What a faster round would save under a pod's own load, at each size of batch.

A round that is 1% slower costs 1% of its request-seconds, and then more: the requests that it
held back make later batches larger. This follows that knock-on along the load as it really came,
so a burst weighs as much as it lasted.
"""

import math
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import accumulate

from specrelease_api.blocks import Day, PodDemand, level_of, requests_at
from specrelease_pod.governor.progress import Progress

_HOUR_SECONDS, _HOURS = 3600, 24
_SPREAD_SECONDS = 60
_MOST_CROWDING = 0.95


@dataclass(slots=True)
class _Sums:
    request_seconds: float = 0.0
    seconds: float = 0.0
    weights: dict[int, float] = field(default_factory=dict)

    def add(self, level: int, weight: float, request_seconds: float = 0.0) -> None:
        self.request_seconds += request_seconds
        self.weights[level] = self.weights.get(level, 0.0) + weight

    def close(self) -> PodDemand:
        weights = {level: round(weight, 4) for level, weight in self.weights.items()}
        requests, busy = round(self.request_seconds, 4), round(self.seconds, 4)
        return PodDemand(request_seconds=requests, seconds=busy, weights=weights)


class DemandMeter:
    def __init__(self) -> None:
        self.day: Day | None = None
        """Once the pod has served for one."""
        self._stretch = _Sums()
        self._hours = deque([_Sums()], maxlen=_HOURS + 1)
        self._hour_ends: float | None = None
        self._crowding = _Crowding()
        self._spread = _Spread()
        self._held: dict[int, float] = {}
        """By level: the requests that would still be here, were rounds there slower by a unit."""
        self._batch = 0
        self._busy_seconds = 0.0
        """Since a request last left."""

    def record(self, progress: Progress) -> None:
        self._turn_hours(progress.start)
        batch, seconds = len(progress.decoded), progress.end - progress.start
        for before in range(self._batch, batch, -1):
            self._note_departure(before, is_full=progress.waiting > 1)
        self._batch = batch + len(progress.first_token_seconds)
        self._spread.record(progress)
        if not batch:
            return
        self._busy_seconds += seconds
        self._stretch.seconds += seconds
        self._add(level_of(batch), batch * seconds, batch * seconds)
        if not progress.first_token_seconds:
            self._crowding.record(batch, seconds, progress.tokens)

    def pop(self) -> PodDemand:
        """All since the last one, or since `restart`."""
        demand = self._stretch.close()
        self.restart()
        return demand

    def restart(self) -> None:
        self._stretch = _Sums()

    def _add(self, level: int, weight: float, request_seconds: float = 0.0) -> None:
        self._stretch.add(level, weight, request_seconds)
        self._hours[-1].add(level, weight, request_seconds)

    def _note_departure(self, batch: int, *, is_full: bool) -> None:
        # Requests that a full pod holds back wait in its queue, where they slow no round.
        if not is_full:
            crowding = self._crowding.at(batch)
            knock_on = self._spread.openness * crowding * self._busy_seconds * (batch > 1)
            for level, held in self._held.items():
                self._add(level, knock_on * held)
                self._held[level] = held * (1 - (1 - crowding) / batch)
        level = level_of(batch)
        self._held[level] = self._held.get(level, 0.0) + 1 - 1 / batch
        self._busy_seconds = 0.0

    def _turn_hours(self, now: float) -> None:
        self._hour_ends = self._hour_ends or now + _HOUR_SECONDS
        while now >= self._hour_ends:
            self._hour_ends += _HOUR_SECONDS
            self._hours.append(_Sums())
            if len(self._hours) > _HOURS:
                self.day = day_of([hour.close() for hour in self._hours])


def day_of(hours: list[PodDemand]) -> Day:
    weights: Counter[int] = Counter()
    for hour in hours:
        weights.update(hour.weights)
    seconds = [hour.request_seconds for hour in hours]
    demand = PodDemand(request_seconds=sum(seconds), weights=dict(weights))
    below = zip(sorted(weights), accumulate(weights[it] for it in sorted(weights)), strict=True)
    median = next((requests_at(level) for level, part in below if 2 * part > weights.total()), 0)
    return Day(demand=demand, peak=round(max(max(seconds) / _HOUR_SECONDS, median), 2))


@dataclass(slots=True)
class _Crowding:
    """A line through time per token against the batch, with each token as one point."""

    tokens: float = 0.0
    batches: float = 0.0
    squares: float = 0.0
    seconds: float = 0.0
    products: float = 0.0

    def record(self, batch: int, seconds: float, tokens: int) -> None:
        self.tokens += tokens
        self.batches += tokens * batch
        self.squares += tokens * batch**2
        self.seconds += batch * seconds
        self.products += batch**2 * seconds

    def at(self, batch: int) -> float:
        """The percent by which a batch that is 1% larger slows each token."""
        mean = self.batches / max(self.tokens, 1)
        if (variance := self.squares / max(self.tokens, 1) - mean**2) <= 0.1:
            return 0.0
        slope = max(self.products - mean * self.seconds, 0) / self.tokens / variance
        token_seconds = self.seconds / self.tokens + slope * (batch - mean)
        return min(slope * batch / max(token_seconds, 1e-9), _MOST_CROWDING)


@dataclass(slots=True)
class _Spread:
    """How much the batch has varied in the last minute."""

    seconds: float = 0.0
    batches: float = 0.0
    squares: float = 0.0
    last: float | None = None

    def record(self, progress: Progress) -> None:
        batch, seconds = len(progress.decoded), progress.end - progress.start
        elapsed = seconds if self.last is None else max(progress.end - self.last, seconds)
        decay, self.last = math.exp(-elapsed / _SPREAD_SECONDS), progress.end
        self.seconds = self.seconds * decay + _SPREAD_SECONDS * (1 - decay)
        self.batches = self.batches * decay + batch * seconds
        self.squares = self.squares * decay + batch**2 * seconds

    @property
    def openness(self) -> float:
        """1 where requests come whatever the pod does, which makes the batch's variance about its
        mean. 0 where each waits for the last to end: nothing that is held back then piles up."""
        if not (self.batches and self.seconds):
            return 0.0
        return min(max(2 * (self.squares / self.batches - self.batches / self.seconds), 0), 1)
