"""How long the current stage, and the canary, should still take at the pace seen so far."""

import math

from specrelease_api.blocks import slices_of
from specrelease_api.canary import Stage
from specrelease_api.findings import StageReport, Verdict
from specrelease_evidence import peak
from specrelease_evidence.forecast import deciding_look
from specrelease_evidence.intervals import LEAST_SAMPLES
from specrelease_operator.decide.control import control_of
from specrelease_operator.decide.judge.comparison import awaits_comparison
from specrelease_operator.decide.judge.exposure import total
from specrelease_operator.decide.state import State


def stage_seconds(state: State, stage: Stage, report: StageReport, *, last: bool) -> int | None:
    """None where there is no pace to go by, as when the service is idle or awaits its peak."""
    gate, elapsed = state.spec.canary.gate, state.seconds_since(report.started_at)
    ours = total(state.ledger.tallies, candidate=True)

    def until(needed: int, gathered: int) -> float:
        if gathered >= needed:
            return 0
        return elapsed * (needed - gathered) / gathered if gathered else math.inf

    waits = [stage.least_seconds(last=last) - elapsed]
    if not state.bundle.speculates:
        served = ours.outcomes.served + ours.replayed_requests
        waits.append(until(gate.min_requests, served))
    elif stage.exposure == 0:
        waits.append(until(gate.shadow_proposals, ours.shadow_proposals))
    else:
        needed = deciding_look(report.look, gate) if last else 1
        unmeasured = not report.pairs and (ours.tokens or ours.replayed_requests)
        awaits_load = last and gate.min_concurrency
        planned = math.inf if awaits_load else needed * _seconds_for_a_pair(state, stage)
        waits.append(planned if unmeasured else until(needed, report.pairs))
        waits.append(math.inf if report.look and report.look.awaited else 0)
    if report.is_proven and report.peak and not peak.assurance(report.peak):
        waits.append(until(gate.looks[0], report.peak.pairs) or math.inf)
    if (comparison := report.comparison) and awaits_comparison(state, stage):
        if comparison.verdict is Verdict.UNAVAILABLE:
            return None
        waits.append(until(LEAST_SAMPLES, comparison.samples) if comparison.samples else 0)
    return _rounded(max(waits)) if 0 < max(waits) < math.inf else None


def outlook(state: State) -> str:
    """For the end of the status message."""
    entered = state.progress.stages
    if (left := entered[-1].remaining_seconds) is None:
        return ""
    stages = state.spec.canary.stages
    later = sum(_least(state, stage, last=stage is stages[-1]) for stage in stages[len(entered) :])
    then = f" in this stage, and at least {_spoken(_rounded(later))} after it" if later else ""
    return f"; about {_spoken(left)} to go{then}"


def _least(state: State, stage: Stage, *, last: bool) -> float:
    seconds = stage.least_seconds(last=last)
    if not stage.exposure or not state.bundle.speculates:
        return seconds
    pairs = state.spec.canary.gate.looks[0] if last else 1
    return max(seconds, pairs * _seconds_for_a_pair(state, stage))


def _seconds_for_a_pair(state: State, stage: Stage) -> float:
    """A pod takes two blocks for a pair, and the service must earn one block's tokens."""
    replicas = max(state.spec.replicas, 1)
    candidates = max(math.floor(stage.intended_weight * replicas / 100), 1)
    pods = max(sum(pod.serves for pod in state.world.pods), candidates)
    earning = 0 if state.spec.canary.replay else 100 / stage.exposure / pods
    seconds = state.spec.canary.gate.block_seconds
    if control_of(state, state.bundle).is_in_place and state.bundle.resumes_at_once:
        seconds = math.prod(slices_of(seconds))
    return seconds * max(2 / candidates, earning)


def _rounded(seconds: float) -> int:
    """Coarsely, so that the passing of time alone seldom changes status."""
    step = 10 if seconds < 120 else 60 if seconds < 3600 else 600
    return step * math.ceil(seconds / step)


def _spoken(seconds: int) -> str:
    if seconds < 120:
        return f"{seconds} s"
    return f"{seconds // 60} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
