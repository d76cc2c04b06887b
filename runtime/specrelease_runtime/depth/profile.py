"""Measured round times, by batch size and depth."""

import math
from dataclasses import dataclass

_EXACT_BATCHES = 8
_BUCKET_GROWTH = 1.25
_SMOOTHING = 0.2
# One round that the machine stalled must not condemn its depth.
_LARGEST_JUMP = 2.0


@dataclass(frozen=True, slots=True)
class Point:
    batch: int
    depth: int
    seconds: float


def bucket_of(batch: int) -> int:
    if batch <= _EXACT_BATCHES:
        return batch
    return _EXACT_BATCHES + math.ceil(math.log(batch / _EXACT_BATCHES, _BUCKET_GROWTH))


class RoundTimes:
    def __init__(self) -> None:
        self._seconds: dict[int, dict[int, float]] = {}

    def seed(self, point: Point) -> None:
        """Start from a profile's figure, unless this pod has measured its own."""
        self.at(point.batch).setdefault(point.depth, point.seconds)

    def observe(self, point: Point) -> None:
        times = self.at(point.batch)
        known = times.get(point.depth, point.seconds)
        seconds = min(point.seconds, known * _LARGEST_JUMP)
        times[point.depth] = known + _SMOOTHING * (seconds - known)

    def at(self, batch: int) -> dict[int, float]:
        """Seconds for each depth that has been measured near this batch size."""
        return self._seconds.setdefault(bucket_of(batch), {})
