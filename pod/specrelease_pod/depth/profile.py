"""Measured round times by batch, context and depth, and the shapes that they support."""

import bisect
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

# The longest context that can be measured leaves room for the tokens of its own rounds.
_CONTEXT_SLACK = 1.125
_SLACK_TOKENS = 64
_LEAST_SPREAD = 1.1


@dataclass(frozen=True, slots=True)
class Point:
    """Rounds in which each of `batch` requests had `depth` drafts."""

    batch: int
    depth: int
    seconds: float
    context: int | None = None
    """Each request's tokens. A profile that did not record them holds for any."""
    propose_seconds: float = 0.0
    """The proposer's part of `seconds`."""
    spread: float = 1.0
    """The 95th percentile over the median."""


@dataclass(frozen=True, slots=True)
class Curve:
    """Seconds at one batch and context, for each depth from 0."""

    target: list[float]
    """All of a round but the proposer's part."""
    propose: list[float]
    spread: float

    @property
    def has_stages(self) -> bool:
        """Without them, all that is known is what asking for each depth costs."""
        return self.propose[-1] > 0

    def toward(self, other: "Curve", share: float) -> "Curve":
        def blend(ours: list[float], theirs: list[float]) -> list[float]:
            return [a + share * (b - a) for a, b in zip(ours, theirs, strict=False)]

        target, propose = blend(self.target, other.target), blend(self.propose, other.propose)
        return Curve(target, propose, max(self.spread, other.spread))

    def target_at(self, depth: float) -> float:
        """For a ragged round, whose mean depth is not whole."""
        whole = min(int(depth), len(self.target) - 2)
        return self.target[whole] + (depth - whole) * (self.target[whole + 1] - self.target[whole])


class Surface:
    """Interpolates between measured shapes, and says nothing of those beyond them."""

    def __init__(self, points: Iterable[Point]) -> None:
        shapes: dict[tuple[int, float], dict[int, Point]] = {}
        for point in points:
            shape = point.batch, math.inf if point.context is None else point.context
            shapes.setdefault(shape, {})[point.depth] = point
        self._curves: dict[int, list[tuple[float, Curve]]] = {}
        for (batch, context), depths in sorted(shapes.items()):
            if 0 in depths and len(depths) > 1:
                self._curves.setdefault(batch, []).append((context, _curve(depths)))
        self._batches = sorted(self._curves)
        self.largest_batch = max(self._batches, default=0)
        self._longest = [self._longest_at(batch) for batch in range(self.largest_batch + 1)]

    def longest_context(self, batch: int) -> float:
        """The longest mean context that is supported at this batch, which may be 0."""
        return self._longest[batch] if batch <= self.largest_batch else 0.0

    def curve(self, batch: int, context: float) -> Curve:
        """For a shape that is supported."""
        below, above = self._around(batch)
        curve = self._at(below, context)
        if above == below:
            return curve
        return curve.toward(self._at(above, context), (batch - below) / (above - below))

    def _longest_at(self, batch: int) -> float:
        """No longer than the smaller batch was measured at, nor more in all than the larger."""
        if not self._batches or batch < self._batches[0]:
            return 0.0
        below, above = self._around(batch)
        longest = min(self._curves[below][-1][0], self._curves[above][-1][0] * above / batch)
        return longest * _CONTEXT_SLACK + _SLACK_TOKENS

    def _around(self, batch: int) -> tuple[int, int]:
        place = bisect.bisect_left(self._batches, batch)
        above = self._batches[place]
        return (above if above == batch else self._batches[place - 1]), above

    def _at(self, batch: int, context: float) -> Curve:
        curves = self._curves[batch]
        place = bisect.bisect_left(curves, context, key=lambda it: it[0])
        if place in (0, len(curves)):
            return curves[min(place, len(curves) - 1)][1]
        (short, first), (long, second) = curves[place - 1 : place + 1]
        return first.toward(second, (context - short) / (long - short))


def _curve(points: dict[int, Point]) -> Curve:
    depths = sorted(points)
    target = [max(points[it].seconds - points[it].propose_seconds, 1e-9) for it in depths]
    propose = [points[it].propose_seconds for it in depths]
    spread = max(sum(it.spread for it in points.values()) / len(points), _LEAST_SPREAD)
    # More rows never take less time, so where they seemed to, the smaller round was disturbed.
    target = list(accumulate(reversed(target), min))[::-1]
    return Curve(_fill(depths, target), _fill(depths, propose), spread)


def _fill(depths: Sequence[int], seconds: Sequence[float]) -> list[float]:
    filled = [seconds[0]]
    for place in range(1, len(depths)):
        steps = depths[place] - depths[place - 1]
        step = (seconds[place] - seconds[place - 1]) / steps
        filled += [seconds[place - 1] + step * count for count in range(1, steps + 1)]
    return filled
