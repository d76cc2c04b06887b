"""Loads, each as one long tape of requests. A canary meets its tape at a random place.

Prompts and outputs are log-normal, and each request has its own acceptance. The trace that the
figures use is Microsoft's Azure LLM inference trace of 2023 (conversation; CC BY 4.0).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from specrelease_evidence.records import UnreadableData
from specrelease_evidence.table import Array
from specrelease_evidence.traces import read_trace

REQUESTS_A_SECOND = 2.0
DAY = 24 * 3600
_SLOT_SECONDS = 5
_MOST_DRAWS = 10**8


@dataclass(frozen=True, eq=False)
class Load:
    name: str
    tape: Array
    """[request, (seconds since the last, prompt tokens, output tokens, acceptance)]."""
    cycle_seconds: float = 3600
    """Times this far apart are alike."""

    @cached_property
    def times(self) -> Array:
        return self.tape[:, 0].cumsum()

    @property
    def seconds(self) -> float:
        return float(self.times[-1])

    def request_at(self, time: float) -> int:
        return int(self.times.searchsorted(time % self.seconds))


def steady(rng: np.random.Generator, days: int) -> Load:
    return _poisson("steady", rng, days, np.ones_like)


def bursty(rng: np.random.Generator, days: int) -> Load:
    """Bursts at four times the calm rate, near what the pod can carry: 20 s in every 100."""

    def shape(times: Array) -> Array:
        switches = rng.exponential([80, 20], (len(times), 2)).cumsum()
        return np.where(switches.searchsorted(times) % 2, 4.0, 1.0)

    return _poisson("bursty", rng, days, shape)


def drifting(rng: np.random.Generator, days: int) -> Load:
    """A daily cycle that begins at its trough, a ninth of its peak."""
    load = _poisson("drifting", rng, days, lambda times: 1 - 0.8 * np.cos(2 * np.pi * times / DAY))
    return replace(load, cycle_seconds=DAY)


def tenants(rng: np.random.Generator, days: int) -> Load:
    """One tenant is steady, with short answers that accept most drafts. The other sends a third of
    the requests in sessions of about a minute, with answers twice as long that accept few."""

    def sessions(times: Array) -> Array:
        switches = rng.exponential([120, 60], (len(times), 2)).cumsum()
        return np.where(switches.searchsorted(times) % 2, 1.0, 0.0)

    parts = []
    for shape, share, length, odds in (
        (np.ones_like, 2 / 3, 0.75, (8, 2)),
        (sessions, 1 / 3, 1.5, (4, 6)),
    ):
        load = _poisson("", rng, days, shape)
        _, prompts, outputs, _ = load.tape.T
        part = [load.times, prompts, length * outputs, rng.beta(*odds, len(outputs))]
        parts.append(np.column_stack(part)[rng.random(len(outputs)) < share])
    tape = np.vstack(parts)
    tape = tape[tape[:, 0].argsort()]
    tape[:, 0] = np.diff(tape[:, 0], prepend=0)
    return Load("tenants", tape)


def traced(rng: np.random.Generator, days: int, path: Path) -> Load:
    """A trace's times, over and over, each time with another random share of them for this pod.
    A trace that is too sparse for that is played faster."""
    times = np.array(read_trace(path))
    span = times[-1] * (1 + 1 / len(times))
    share = REQUESTS_A_SECOND * span / len(times)
    times, span = times / max(share, 1), span / max(share, 1)
    laps = math.ceil(days * DAY / span)
    if laps * len(times) > _MOST_DRAWS:
        raise UnreadableData(f"it is too dense: {len(times)} arrivals in {span:g} s")
    tape = (span * np.arange(laps)[:, None] + times)[rng.random((laps, len(times))) < share]
    return _load("trace", rng, tape)


def other_requests(load: Load, share: float, rng: np.random.Generator) -> Load:
    """What a neighbouring pod meets: this share of the same arrivals, asking for other things."""
    kept = rng.random(len(load.tape)) < share
    gaps = np.diff(load.times[kept], prepend=0)
    return Load(load.name, np.column_stack([gaps, rng.permutation(load.tape)[kept, 1:]]))


def _poisson(
    name: str, rng: np.random.Generator, days: int, shape: Callable[[Array], Array]
) -> Load:
    slots = np.arange(0.0, days * DAY, _SLOT_SECONDS)
    rates = shape(slots)
    starts = slots.repeat(rng.poisson(REQUESTS_A_SECOND * _SLOT_SECONDS * rates / rates.mean()))
    return _load(name, rng, np.sort(starts + _SLOT_SECONDS * rng.random(len(starts))))


def _load(name: str, rng: np.random.Generator, times: Array) -> Load:
    prompts, outputs = (rng.lognormal(np.log(median), 0.7, len(times)) for median in (800, 160))
    acceptance = rng.beta(6, 4, len(times))
    return Load(name, np.column_stack([np.diff(times, prepend=0), prompts, outputs, acceptance]))
