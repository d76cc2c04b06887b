"""When an open loop sends its requests, in seconds from the first."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from random import Random

LONGEST_GAP_SECONDS = 60.0


def random_arrivals(count: int, rate: float, burstiness: float, random: Random) -> list[float]:
    """Gamma gaps, whose deviation is `burstiness` times their mean. At 1, a Poisson process."""
    shape = burstiness**-2
    return _offsets(random.gammavariate(shape, 1 / (shape * rate)) for _ in range(count - 1))


def traced_arrivals(times: Sequence[float], speed: float) -> list[float]:
    """A quiet night in the trace is not waited out."""
    return _offsets(min((b - a) / speed, LONGEST_GAP_SECONDS) for a, b in pairwise(times))


def mean_rate(times: Sequence[float]) -> float:
    return (len(times) - 1) / (times[-1] - times[0])


def _offsets(gaps: Iterable[float]) -> list[float]:
    return [round(offset, 6) for offset in accumulate(gaps, initial=0.0)]
