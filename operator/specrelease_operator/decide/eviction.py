"""Replaces pods that cannot be brought in line, and never more at once than the release allows."""

from specrelease_operator.decide.bounds import Bounds
from specrelease_operator.decide.plan import Plan
from specrelease_operator.world import Pod


def with_replacements(plan: Plan, wanted: dict[str, int], bounds: Bounds) -> dict[str, int]:
    """Where no serving pod may go, its replacement starts first."""
    plan.overdue += _running_another_seal(plan)
    first = next(iter(wanted), "")
    late = sum(pod.serves and pod.revision == first for pod in plan.overdue)
    if (
        not late
        or bounds.least_serving < plan.spec.replicas
        or plan.is_withdrawn(plan.revisions[first])
    ):
        return wanted
    if sum(wanted.values()) >= bounds.most_pods and not plan.progress.stages:
        wanted = {
            first: wanted[first]
        }  # A candidate that takes no requests yet gives up its place.
    return wanted | {first: wanted[first] + min(late, bounds.most_pods - sum(wanted.values()))}


def evict(plan: Plan, bounds: Bounds) -> None:
    reached = [name for name in plan.replicas if plan.reaches(name)]
    serving = sum(min(plan.world.serving(name), plan.replicas[name]) for name in reached)
    spare = serving - bounds.least_serving
    for pod in plan.overdue:
        is_needed = pod.serves and plan.reaches(pod.revision)
        if pod.name not in plan.evictions and (spare > 0 or not is_needed):
            plan.evictions.append(pod.name)
            spare -= is_needed


def _running_another_seal(plan: Plan) -> list[Pod]:
    """Their revision was sealed again. A Deployment replaces them only if the image is new."""
    world = plan.world
    return [
        pod
        for revision in plan.sealed_revisions
        if revision.name in world.deployments and not world.deployments[revision.name].rolling
        for pod in world.pods_of(revision.name)
        if pod.report and pod.report.release_id != revision.release_id and not pod.stopping
    ]
