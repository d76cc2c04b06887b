"""A new target, engine or image must do no harm beside the serving revision."""

from specrelease_api.blocks import Pace
from specrelease_api.bundle import Bundle
from specrelease_api.findings import Comparison, Verdict
from specrelease_api.ladder import Cause
from specrelease_api.status import Revision
from specrelease_evidence.revisions import compare
from specrelease_operator.decide.exposure import total
from specrelease_operator.decide.plan import Plan


def yardstick(plan: Plan) -> Revision | None:
    """The serving revision, if the candidate differs from it in more than how it speculates."""
    stable = plan.stable
    if stable is None or plan.trial is None:
        return None
    ours, theirs = plan.seals[plan.current.name], plan.seals[stable.name]
    return stable if _without_speculation(ours) != _without_speculation(theirs) else None


def compare_with_serving(plan: Plan) -> tuple[Comparison | None, Cause | None]:
    if (stable := yardstick(plan)) is None:
        return None, None
    if excuse := _why_it_is_no_yardstick(plan, stable):
        return Comparison(verdict=Verdict.UNAVAILABLE, message=excuse), None
    return compare(_paces(plan, plan.current), _paces(plan, stable), plan.spec.canary.gate)


def _without_speculation(sealed: Bundle) -> object:
    runtime = sealed.runtime
    stock = runtime.args, runtime.topology
    return sealed.target, runtime.engine, runtime.image, runtime.kernel_build, stock


def _why_it_is_no_yardstick(plan: Plan, stable: Revision) -> str | None:
    """A serving revision that is gone or broken must not keep its replacement out."""
    pods = [pod for pod in plan.world.pods_of(stable.name) if pod.serves]
    if not pods:
        return "it has no ready pod" if _is_away_for_good(plan, stable) else None
    traffic = total(plan.progress.tallies, candidate=False)
    if 2 * traffic.errors > traffic.requests >= plan.spec.canary.gate.min_requests:
        return "most of its requests fail"
    meters = [pod.report.meter for pod in pods if pod.report]
    if meters and all(meter.trial == plan.trial and meter.paces is None for meter in meters):
        return "its pods are uncertified, or too old to time themselves"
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
