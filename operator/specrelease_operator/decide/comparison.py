"""Every candidate must do no harm beside the serving revision, and no comparison is no proof."""

from specrelease_api.blocks import Pace
from specrelease_api.canary import Stage
from specrelease_api.findings import Comparison, Verdict
from specrelease_api.ladder import Cause
from specrelease_api.status import Revision
from specrelease_evidence.revisions import compare
from specrelease_operator.decide.exposure import total
from specrelease_operator.decide.plan import Plan


def yardstick(plan: Plan) -> Revision | None:
    """The serving revision, while another is on trial."""
    return None if plan.trial is None or plan.is_stable(plan.current) else plan.stable


def compare_with_serving(plan: Plan) -> tuple[Comparison | None, list[Cause]]:
    if (stable := yardstick(plan)) is None:
        return None, []
    *earlier, stage = plan.progress.stages
    if stage.intended_weight >= 100:
        kept = (it.comparison for it in reversed(earlier) if it.comparison)
        why = "a weight of 100 leaves it no pod, and no earlier stage compared the two"
        return next((it for it in kept if it.verdict is Verdict.PASS), _unavailable(why)), []
    if excuse := _why_it_is_no_yardstick(plan, stable):
        return _unavailable(excuse), []
    return compare(_paces(plan, plan.current), _paces(plan, stable), plan.spec.canary.gate)


def awaits_comparison(plan: Plan, stage: Stage) -> bool:
    """The last stage does, and so does the last one that can time both revisions."""
    stages, speculates = plan.spec.canary.stages, plan.seals[plan.current.name].speculates
    able = [it for it in stages if it.intended_weight < 100 and (it.exposure or not speculates)]
    return stage in (stages[-1], *able[-1:])


def _unavailable(why: str) -> Comparison:
    return Comparison(verdict=Verdict.UNAVAILABLE, message=why)


def _why_it_is_no_yardstick(plan: Plan, stable: Revision) -> str | None:
    """What waiting will not mend."""
    pods = [pod for pod in plan.world.pods_of(stable.name) if pod.serves]
    if not pods:
        return "it has no ready pod" if _is_away_for_good(plan, stable) else None
    traffic = total(plan.progress.tallies, candidate=False).outcomes
    if 2 * traffic.failed > traffic.admitted >= plan.spec.canary.gate.min_requests:
        return "most of its requests fail"
    meters = [pod.report.meter for pod in pods if pod.report]
    if meters and all(meter.trial == plan.trial and meter.paces is None for meter in meters):
        return "its pods are not certified, so they do not time themselves"
    return None


def _is_away_for_good(plan: Plan, stable: Revision) -> bool:
    """And not only scaled to zero with the candidate, or having a pod replaced."""
    world, patience = plan.world, plan.spec.rollout.progress_deadline_seconds
    if not world.serving(plan.current.name):
        return False
    if not world.replicas_of(stable.name) or world.deployments[stable.name].problem:
        return True
    return any(
        (pod.problem and not pod.is_unschedulable)
        or plan.seconds_since(pod.unready_since or plan.now) > patience
        for pod in world.pods_of(stable.name)
        if not pod.stopping
    )


def _paces(plan: Plan, revision: Revision) -> list[Pace]:
    meters = (pod.report.meter for pod in plan.world.pods_of(revision.name) if pod.report)
    return [pace for meter in meters if meter.trial == plan.trial for pace in meter.paces or ()]
