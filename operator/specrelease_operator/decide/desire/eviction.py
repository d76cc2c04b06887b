"""Replaces pods that cannot be brought in line, and never more at once than the release allows."""

from specrelease_operator.decide.placement import Bounds, Placement
from specrelease_operator.decide.rungs import late_pods
from specrelease_operator.decide.state import State
from specrelease_operator.world import Pod


def with_replacements(state: State, wanted: dict[str, int], bounds: Bounds) -> dict[str, int]:
    """Where no serving pod may go, its replacement starts first."""
    first = next(iter(wanted), "")
    late = sum(pod.serves and pod.revision == first for pod in _overdue(state))
    if (
        not late
        or bounds.least_serving < state.spec.replicas
        or state.is_withdrawn(state.revisions[first])
    ):
        return wanted
    if sum(wanted.values()) >= bounds.most_pods and not state.progress.stages:
        wanted = {
            first: wanted[first]
        }  # A candidate that takes no requests yet gives up its place.
    return wanted | {first: wanted[first] + min(late, bounds.most_pods - sum(wanted.values()))}


def evictions(state: State, placed: Placement, bounds: Bounds) -> tuple[str, ...]:
    reached = [name for name in placed.replicas if placed.reaches(state.world, name)]
    serving = sum(min(state.world.serving(name), placed.replicas[name]) for name in reached)
    spare = serving - bounds.least_serving
    evicted: list[str] = []
    for pod in _overdue(state):
        is_needed = pod.serves and placed.reaches(state.world, pod.revision)
        if pod.name not in evicted and (spare > 0 or not is_needed):
            evicted.append(pod.name)
            spare -= is_needed
    return tuple(evicted)


def _overdue(state: State) -> list[Pod]:
    """Pods that only their replacement can bring in line."""
    late = (pod for revision in state.revisions.values() for pod in late_pods(state, revision))
    return [pod for pod in late if not pod.stopping] + _running_another_seal(state)


def _running_another_seal(state: State) -> list[Pod]:
    """Their revision was sealed again. A Deployment replaces them only if the image is new."""
    world = state.world
    return [
        pod
        for revision in state.sealed_revisions
        if revision.name in world.deployments and not world.deployments[revision.name].rolling
        for pod in world.pods_of(revision.name)
        if pod.report and pod.report.release_id != revision.release_id and not pod.stopping
    ]
