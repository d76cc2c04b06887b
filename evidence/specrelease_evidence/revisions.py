"""A candidate beside the serving revision, at the loads at which that one serves.

Their pods never get the same load, so each of its levels is set against the candidate's nearest.
More load never makes a request faster, nor a pod's whole output smaller, which bounds what the
candidate would have done at the level itself.
"""

import math
from collections.abc import Callable, Iterable, Sequence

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
    if harms := [harm for check in _HARMS if (harm := check(found, gate))]:
        return found.replace(message="; ".join(harm.message for harm in harms)), harms
    if doubt := _doubt(found, matches, gate):
        return found.replace(verdict=Verdict.INSUFFICIENT, message=doubt), []
    return found.replace(verdict=Verdict.PASS, message=f"goodput {goodput}"), []


def _slower(found: Comparison, gate: Gate) -> Cause | None:
    goodput, floor = found.goodput, -gate.allowed_slowdown_percent
    if goodput is None or goodput.upper >= floor:
        return None
    message = f"goodput is below the serving revision's: {goodput}"
    return OperatorReason.SLOWER_THAN_SERVING.cause(message, goodput.upper, floor)


def _later_first_token(found: Comparison, gate: Gate) -> Cause | None:
    ttft, most = found.ttft, gate.max_ttft_increase_percent
    if ttft is None or ttft.lower <= most:
        return None
    message = f"time to first token is above the serving revision's: {ttft}"
    return OperatorReason.TTFT_ABOVE_MARGIN.cause(message, ttft.lower, most)


_HARMS: tuple[Callable[[Comparison, Gate], Cause | None], ...] = (_slower, _later_first_token)


def _doubt(found: Comparison, matches: Sequence[Match], gate: Gate) -> str | None:
    floor, most = -gate.allowed_slowdown_percent, gate.max_ttft_increase_percent
    if found.goodput is None:
        return f"{found.samples} of {LEAST_SAMPLES} samples of each"
    if found.goodput.lower <= floor:
        gap = sum(it.weight * abs(it.gap) for it in matches) / sum(it.weight for it in matches)
        hint = ", and their pods' loads differ: balance requests between them, or use canary.replay"
        hint *= gap > _UNEQUAL_LOAD
        return f"goodput {found.goodput} is not surely above {floor:+g}%{hint}"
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


def _pooled(samples: Iterable[tuple[int, Moments]]) -> Levels:
    pooled: Levels = {}
    for level, moments in samples:
        if moments.count:
            pooled[level] = pooled.get(level, Moments()) + moments
    return pooled
