"""Every candidate must do no harm beside the serving revision, and no comparison is no proof."""

from specrelease_api.blocks import Pace
from specrelease_api.canary import Stage
from specrelease_api.findings import Comparison, Verdict
from specrelease_api.ladder import Cause
from specrelease_api.status import Revision
from specrelease_evidence.revisions import compare
from specrelease_operator.decide.judge.exposure import total
from specrelease_operator.decide.state import State


def yardstick(state: State) -> Revision | None:
    """The serving revision, while another is on trial."""
    return None if state.trial is None or state.is_stable(state.current) else state.stable


def compare_with_serving(state: State) -> tuple[Comparison | None, list[Cause]]:
    if (stable := yardstick(state)) is None:
        return None, []
    *earlier, stage = state.progress.stages
    if stage.intended_weight >= 100:
        kept = (it.comparison for it in reversed(earlier) if it.comparison)
        why = "a weight of 100 leaves it no pod, and no earlier stage compared the two"
        return next((it for it in kept if it.verdict is Verdict.PASS), _unavailable(why)), []
    if excuse := _why_it_is_no_yardstick(state, stable):
        return _unavailable(excuse), []
    return compare(_paces(state, state.current), _paces(state, stable), state.spec.canary.gate)


def awaits_comparison(state: State, stage: Stage) -> bool:
    """The last stage does, and so does the last one that can time both revisions."""
    stages, speculates = state.spec.canary.stages, state.bundle.speculates
    able = [it for it in stages if it.intended_weight < 100 and (it.exposure or not speculates)]
    return stage in (stages[-1], *able[-1:])


def _unavailable(why: str) -> Comparison:
    return Comparison(verdict=Verdict.UNAVAILABLE, message=why)


def _why_it_is_no_yardstick(state: State, stable: Revision) -> str | None:
    """What waiting will not mend."""
    pods = [pod for pod in state.world.pods_of(stable.name) if pod.serves]
    if not pods:
        return "it has no ready pod" if _is_away_for_good(state, stable) else None
    traffic = total(state.ledger.tallies, candidate=False).outcomes
    if 2 * traffic.failed > traffic.admitted >= state.spec.canary.gate.min_requests:
        return "most of its requests fail"
    meters = [pod.report.meter for pod in pods if pod.report]
    if meters and all(meter.trial == state.trial and meter.paces is None for meter in meters):
        return "its pods are not certified, so they do not time themselves"
    return None


def _is_away_for_good(state: State, stable: Revision) -> bool:
    """And not only scaled to zero with the candidate, or having a pod replaced."""
    world = state.world
    if not world.serving(state.current.name):
        return False
    if not world.replicas_of(stable.name) or world.deployments[stable.name].problem:
        return True
    return any(
        (pod.problem and not pod.is_unschedulable) or state.has_waited_too_long(pod)
        for pod in world.pods_of(stable.name)
        if not pod.stopping
    )


def _paces(state: State, revision: Revision) -> list[Pace]:
    meters = (pod.report.meter for pod in state.world.pods_of(revision.name) if pod.report)
    return [pace for meter in meters if meter.trial == state.trial for pace in meter.paces or ()]
