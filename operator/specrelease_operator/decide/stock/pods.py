"""How a revision's pods divide into the two kinds. The ladder is walked by changing that."""

import math

from specrelease_api.status import Revision
from specrelease_operator.decide.bounds import Bounds
from specrelease_operator.decide.certification import passing_receipts
from specrelease_operator.decide.ladder import ceiling
from specrelease_operator.decide.plan import Plan

Kinds = tuple[int, int]
"""Target-only pods, and pods that speculate."""


def needs_canary_pods(plan: Plan) -> bool:
    return plan.on_trial and _may_speculate(plan, plan.current)


def least_room(plan: Plan) -> int:
    """The pods that a canary needs beyond those that must serve: it takes one of each kind."""
    return (1 if plan.stable in (None, plan.current) else 2) if needs_canary_pods(plan) else 0


def canary_pods(plan: Plan, bounds: Bounds) -> int:
    """They are out of the traffic between their turns, so they come on top of those that serve."""
    if not needs_canary_pods(plan):
        return 0
    entered = len(plan.progress.stages)
    exposure = plan.spec.canary.stages[entered - 1].exposure if entered else 0
    room = bounds.most_pods - bounds.least_serving - least_room(plan) + 1
    return min(max(math.ceil(exposure * plan.spec.replicas / 100), 1), room, plan.spec.replicas)


def divide_pods(plan: Plan, wanted: dict[str, int], bounds: Bounds) -> None:
    """One move toward each revision's division, within the bounds that placement keeps."""
    for revision in plan.sealed_revisions:
        name, sealed = revision.name, plan.seals[revision.name]
        if name not in plan.replicas or not (sealed.runtime.is_stock and sealed.speculates):
            continue
        if name in wanted:
            aim = _aim(plan, revision, plan.replicas[name], canary_pods(plan, bounds))
            kinds = _step_toward(plan, name, aim, bounds)
        else:
            kinds = _shrunk(plan, name, plan.replicas[name])
            aim = kinds[0], 0
        plan.replicas[name], plan.speculating[name] = sum(kinds), kinds[1]
        plan.pods_changing |= name in wanted and kinds != aim
        if kinds[1] > aim[1] or (kinds[1] and not kinds[0]):
            plan.carrying.add(name)


def _may_speculate(plan: Plan, revision: Revision) -> bool:
    sealed = plan.seals[revision.name]
    return sealed.runtime.is_stock and sealed.speculates and ceiling(plan, revision)[1] is None


def _aim(plan: Plan, revision: Revision, pods: int, canaries: int) -> Kinds:
    if not pods or not _may_speculate(plan, revision):
        return pods, 0
    if revision.promoted_by:
        return (0, pods) if passing_receipts(plan, revision) else (max(pods - 1, 1), 1)
    return (max(pods - canaries, 1), canaries) if revision.name == plan.current.name else (pods, 0)


def _live(plan: Plan, name: str) -> tuple[Kinds, Kinds]:
    """The Deployments' sizes, and how many of each one's pods serve."""
    both = plan.world.deployments.get(name)
    sizes = (both.replicas - both.speculating, both.speculating) if both else (0, 0)
    serving = [pod.speculative for pod in plan.world.pods_of(name) if pod.serves]
    return sizes, (min(serving.count(False), sizes[0]), min(serving.count(True), sizes[1]))


def _step_toward(plan: Plan, name: str, aim: Kinds, bounds: Bounds) -> Kinds:
    sizes, serving = _live(plan, name)
    others = {other: pods for other, pods in plan.replicas.items() if other != name}
    reached = (other for other in others if plan.selected in (None, other))
    elsewhere = sum(min(plan.world.serving(other), others[other]) for other in reached)
    spare = max(elsewhere + sum(serving) - bounds.least_serving, 0)
    kinds = []
    for size, ready, goal in zip(sizes, serving, aim, strict=True):
        kinds.append(min(size, max(goal, ready - spare)))
        spare -= max(ready - kinds[-1], 0)
    taken = sum(others.values()) - sum(plan.standby.values())
    # Placement may have found room that the bounds do not show, in the place of broken pods.
    most = max(bounds.most_pods - taken, plan.replicas[name])
    for kind, goal in enumerate(aim):
        kinds[kind] += max(min(goal - kinds[kind], most - sum(kinds)), 0)
    return kinds[0], kinds[1]


def _shrunk(plan: Plan, name: str, pods: int) -> Kinds:
    """On its way out it starts nothing, and keeps what serves, target-only pods first."""
    sizes, serving = _live(plan, name)
    speculating = min(sizes[1], max(pods - serving[0], 0))
    return min(sizes[0], pods - speculating), speculating
