"""A candidate beside the serving revision, at the loads at which that one serves.

Their pods never get the same load, so each of its levels is set against the candidate's nearest.
More load never makes a request faster, nor a pod's whole output smaller, which bounds what the
candidate would have done at the level itself.
"""

import math
from collections.abc import Iterable, Sequence

from specrelease_api.blocks import Moments, Pace, requests_at
from specrelease_api.canary import Gate
from specrelease_api.findings import Comparison, Interval, Verdict
from specrelease_api.ladder import Cause
from specrelease_api.reasons import OperatorReason
from specrelease_evidence import intervals
from specrelease_evidence.gate import RUNNING_ALPHA
from specrelease_evidence.intervals import LEAST_SAMPLES, Match

Levels = dict[int, Moments]
_UNEQUAL_LOAD = math.log(1.1)
_CLEARLY_LARGER_LEVELS = 2
_SLICES_FLATTER = 1.015
"""The candidate is timed in short slices, which can still read this much too fast."""
_QUEUES = "the first token is later than in a larger batch of the serving revision"


def compare(
    candidate: Sequence[Pace], serving: Sequence[Pace], gate: Gate
) -> tuple[Comparison, list[Cause]]:
    waiting = all(any(pace.with_waiting for pace in side) for side in (candidate, serving))
    sides = [[it for it in side if it.with_waiting == waiting] for side in (candidate, serving)]
    ours, theirs = (_pooled((it.level, it.goodput) for it in side) for side in sides)
    matches = _nearest(ours, theirs)
    goodput = intervals.matched_change(ours, theirs, matches, RUNNING_ALPHA)
    ttft = _ttft_change(*(_pooled((it.level, it.ttft) for it in side) for side in sides))
    samples = min(intervals.usable_samples(side) for side in (ours, theirs))

    found = Comparison(
        verdict=Verdict.FAIL, message="", samples=samples, goodput=goodput, ttft=ttft
    )
    checks = (
        _slower(goodput, gate),
        _later(ttft, gate, "time to first token is above the serving revision's"),
        _later(_ttft_when_full(candidate, serving), gate, _QUEUES),
    )
    if harms := [harm for harm in checks if harm]:
        return found.replace(message="; ".join(harm.message for harm in harms)), harms
    if doubt := _doubt(found, matches, gate):
        return found.replace(verdict=Verdict.INSUFFICIENT, message=doubt), []
    return found.replace(verdict=Verdict.PASS, message=f"end-to-end speed {goodput}"), []


def _slower(goodput: Interval | None, gate: Gate) -> Cause | None:
    if goodput is None or goodput.upper >= (floor := -gate.allowed_slowdown_percent):
        return None
    message = f"end-to-end speed is below the serving revision's: {goodput}"
    return OperatorReason.SLOWER_THAN_SERVING.cause(message, goodput.upper, floor)


def _later(ttft: Interval | None, gate: Gate, words: str) -> Cause | None:
    if ttft is None or ttft.lower <= (most := gate.max_ttft_increase_percent):
        return None
    return OperatorReason.TTFT_ABOVE_MARGIN.cause(f"{words}: {ttft}", ttft.lower, most)


def _doubt(found: Comparison, matches: Sequence[Match], gate: Gate) -> str | None:
    floor, most = -gate.allowed_slowdown_percent, gate.max_ttft_increase_percent
    if found.goodput is None:
        return f"{found.samples} of {LEAST_SAMPLES} samples of each"
    if (100 + found.goodput.lower) / _SLICES_FLATTER - 100 <= floor:
        gap = sum(it.weight * abs(it.gap) for it in matches) / sum(it.weight for it in matches)
        hint = ", and their pods' loads differ: balance requests between them, or use canary.replay"
        hint *= gap > _UNEQUAL_LOAD
        return f"end-to-end speed {found.goodput} is not surely above {floor:+g}%{hint}"
    if found.ttft and found.ttft.estimate > most:
        return f"time to first token {found.ttft} may be above {most:+g}%"
    return None


def _nearest(ours: Levels, theirs: Levels) -> list[Match]:
    """A level weighs as much as the time that the serving revision's clients spent at it."""
    matches = []
    for level, samples in theirs.items() if ours else ():
        _, near = min((abs(own - level), own) for own in ours)
        gap = math.log(requests_at(near) / requests_at(level))
        matches.append(Match(near, level, samples.count * requests_at(level), gap))
    return matches


def _ttft_change(ours: Levels, theirs: Levels) -> Interval | None:
    """Nothing bounds a wait under more load, so it is set only against as much load or more."""
    matches = [
        Match(level, min(heavier), samples.count * requests_at(level))
        for level, samples in ours.items()
        if (heavier := [other for other in theirs if other >= level])
    ]
    return intervals.matched_change(ours, theirs, matches, RUNNING_ALPHA)


def _ttft_when_full(candidate: Sequence[Pace], serving: Sequence[Pace]) -> Interval | None:
    """At the candidate's largest batch, against a clearly larger one of the serving revision.

    A queue that only grows takes the candidate to loads that the other never sees.
    """
    ours, theirs = (
        _pooled((it.level, it.ttft) for it in side if not it.with_waiting)
        for side in (candidate, serving)
    )
    larger = [level for level in theirs if ours and level >= max(ours) + _CLEARLY_LARGER_LEVELS]
    matches = [Match(max(ours), min(larger), 1)] if larger else []
    return intervals.matched_change(ours, theirs, matches, RUNNING_ALPHA)


def _pooled(samples: Iterable[tuple[int, Moments]]) -> Levels:
    pooled: Levels = {}
    for level, moments in samples:
        if moments.count:
            pooled[level] = pooled.get(level, Moments()) + moments
    return pooled
