"""The latency model L = C1 / (1 - rate * C2), fitted to recent rounds, and the signs of saturation.

A round's time is fitted as a fixed part and a part for each row. C1 is the fixed part of all the
rounds that a request takes, and C2 the rest of the engine's time, shared among the requests.

The stability margin is 1 - rate * C2. It takes no account of the batch cap, which shows in the
queue instead.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np

_TICK_SECONDS = 1.0
_TICKS = 30
_FEWEST_REQUESTS = 8
_FEWEST_TICKS = 6
_FEWEST_FOR_A_TAIL = 200
_THIN_MARGIN = 0.1
_PREEMPTIONS_A_REQUEST = 0.1
_RECOMPUTED_SHARE = 0.1
_TAIL_GAP = 2.0


class Sign(StrEnum):
    THIN_MARGIN = "thin_margin"
    """The stability margin is below 0.1."""
    QUEUE_GROWTH = "queue_growth"
    """The queue is longer in each third of the window."""
    PREEMPTION = "preemption"
    """There is more than one for ten admissions."""
    CACHE_CHURN = "cache_churn"
    """The KV rows lost to preemption exceed a tenth of those processed."""
    ADMISSION_DELAY = "admission_delay"
    """The mean wait for the batch exceeds the latency of a request that is served alone."""
    RESIDUAL_DRIFT = "residual_drift"
    """The median round is outside the profile's envelope."""
    TAIL_GAP = "tail_gap"
    """For its size, the p99 round is over twice the p95."""


@dataclass(frozen=True, slots=True)
class LoadFit:
    arrival_rate: float = 0.0
    fixed_seconds: float | None = None
    """C1. Like C2, it is unknown until enough requests have ended."""
    marginal_seconds: float | None = None
    """C2."""
    waiting: int = 0
    signs: tuple[Sign, ...] = ()

    @property
    def margin(self) -> float | None:
        marginal = self.marginal_seconds
        return None if marginal is None else 1 - self.arrival_rate * marginal

    @property
    def is_saturated(self) -> bool:
        """One sign may be chance."""
        return len(self.signs) > 1


@dataclass(slots=True)
class Tick:
    """What happened in about a second. The scheduler and the engine count into it."""

    start: float
    arrivals: int = 0
    departures: int = 0
    admissions: int = 0
    admission_seconds: float = 0.0
    preemptions: int = 0
    lost_rows: int = 0
    waiting: int = 0
    request_rounds: int = 0
    busy_seconds: float = 0.0
    rounds: list[tuple[int, float]] = field(default_factory=list)
    """Each round's rows and seconds."""


class LoadWatch:
    def __init__(self, now: float) -> None:
        self.tick = Tick(now)
        self.load = LoadFit()
        self._ticks: deque[Tick] = deque(maxlen=_TICKS)
        self._rounds: deque[np.ndarray] = deque(maxlen=_TICKS)

    def record(self, rows: int, requests: int, seconds: float) -> bool:
        """True once the tick is full, even if nobody has asked for the load."""
        tick = self.tick
        tick.rounds.append((rows, seconds))
        tick.request_rounds += requests
        tick.busy_seconds += seconds
        return tick.busy_seconds >= _TICK_SECONDS

    def is_due(self, now: float) -> bool:
        return now >= self.tick.start + _TICK_SECONDS

    def advance(self, now: float, waiting: int, drift: float | None) -> None:
        """End the tick, and fit the model again."""
        self.tick.waiting = waiting
        self._ticks.append(self.tick)
        self._rounds.append(np.array(self.tick.rounds, float).reshape(-1, 2))
        self.tick = Tick(now)
        while len(self._ticks) > 1 and self._ticks[1].start < now - _TICKS * _TICK_SECONDS:
            self._ticks.popleft()
            self._rounds.popleft()
        self.load = _fit(list(self._ticks), np.concatenate(self._rounds), now, drift)


def _fit(ticks: Sequence[Tick], rounds: np.ndarray, now: float, drift: float | None) -> LoadFit:
    rate = sum(it.arrivals for it in ticks) / (now - ticks[0].start)
    ended = sum(it.departures for it in ticks)
    admissions = max(sum(it.admissions for it in ticks), 1)
    delay = sum(it.admission_seconds for it in ticks) / admissions
    rows, seconds = rounds.T
    signs = {
        Sign.QUEUE_GROWTH: _is_growing([it.waiting for it in ticks]),
        Sign.PREEMPTION: sum(it.preemptions for it in ticks) > _PREEMPTIONS_A_REQUEST * admissions,
        Sign.CACHE_CHURN: sum(it.lost_rows for it in ticks) > _RECOMPUTED_SHARE * rows.sum(),
        Sign.RESIDUAL_DRIFT: drift is not None and drift > 1,
    }
    fixed = marginal = None
    if ended >= _FEWEST_REQUESTS and len(rows) and (line := _line(rows, seconds)):
        each_round, each_row = line
        fixed = each_round * sum(it.request_rounds for it in ticks) / ended
        marginal = each_row * float(rows.sum()) / ended
        signs[Sign.THIN_MARGIN] = 1 - rate * marginal < _THIN_MARGIN
        signs[Sign.ADMISSION_DELAY] = delay > fixed + marginal
        signs[Sign.TAIL_GAP] = _has_a_long_tail(seconds / (each_round + each_row * rows))
    shown = tuple(sign for sign in Sign if signs.get(sign))
    return LoadFit(rate, fixed, marginal, ticks[-1].waiting, shown)


def _line(rows: np.ndarray, seconds: np.ndarray) -> tuple[float, float] | None:
    """Least squares, with neither part below 0. Rounds of one size cannot tell the two apart."""
    mean_rows, mean_seconds = float(rows.mean()), float(seconds.mean())
    centred = rows - mean_rows
    if not (squares := float((centred * centred).sum())):
        return None
    slope = min(max(float((centred * seconds).sum()) / squares, 0.0), mean_seconds / mean_rows)
    return mean_seconds - slope * mean_rows, slope


def _is_growing(waiting: Sequence[int]) -> bool:
    if len(waiting) < _FEWEST_TICKS:
        return False
    third = len(waiting) // 3
    first, middle, last = waiting[:third], waiting[-2 * third : -third], waiting[-third:]
    return sum(first) + third <= sum(middle) <= sum(last) - third


def _has_a_long_tail(residuals: np.ndarray) -> bool:
    if (count := len(residuals)) < _FEWEST_FOR_A_TAIL:
        return False
    residuals.sort()
    return bool(residuals[count * 99 // 100] > _TAIL_GAP * residuals[count * 95 // 100])
