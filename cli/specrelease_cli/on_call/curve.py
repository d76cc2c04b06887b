"""The gain against load, as coordinates for a plot that is 100 wide and 100 high."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from specrelease_api.findings import GainAtLoad


class CurvePlot(NamedTuple):
    line: str
    band: str
    zero: float
    batches: list[tuple[int, float]]
    gains: list[tuple[int, float]]
    """Each is a tick's value and place."""
    stops_paying_at: int | None


def plot_of(curve: Sequence[GainAtLoad]) -> CurvePlot:
    """Its range holds 0 and every estimate, and a wider band is cut off."""
    estimates = [0, *(it.gain.estimate for it in curve)]
    step = 10 * math.ceil(max(max(estimates) - min(estimates), 1) / 40)
    low, high = (round(it(estimates) / step) + way for it, way in ((min, -1), (max, 1)))
    across = _scale(math.log(curve[0].batch) - 0.1, math.log(curve[-1].batch) + 0.1)
    down = _scale(high * step, low * step)

    def points(field: str, along: Sequence[GainAtLoad]) -> str:
        pairs = ((across(math.log(it.batch)), down(getattr(it.gain, field))) for it in along)
        return " ".join(f"{x},{y}" for x, y in pairs)

    paying = [it.batch for it in curve if it.gain.estimate > 0]
    return CurvePlot(
        line=points("estimate", curve),
        band=f"{points('upper', curve)} {points('lower', curve[::-1])}",
        zero=down(0),
        batches=[(it.batch, across(math.log(it.batch))) for it in curve],
        gains=[(step * tick, down(step * tick)) for tick in range(low, high + 1)],
        stops_paying_at=next((it.batch for it in curve if it.batch > max(paying, default=0)), None),
    )


def _scale(first: float, last: float) -> Callable[[float], float]:
    return lambda value: round(100 * min(max((value - first) / (last - first), 0), 1), 2)
