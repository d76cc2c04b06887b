"""How many pods each revision has, and which of them the Service selects."""

import math

from specrelease_api.ladder import Rung
from specrelease_api.status import Revision
from specrelease_operator.decide.bounds import Bounds
from specrelease_operator.decide.eviction import evict, with_replacements
from specrelease_operator.decide.plan import Obstacle, Plan
from specrelease_operator.decide.revisions import seal_lost
from specrelease_operator.decide.standby import standby_pods
from specrelease_operator.decide.stock.pods import canary_pods, divide_pods, least_room
from specrelease_operator.decide.traffic import wanted_split
from specrelease_operator.world import Pod


def place_pods(plan: Plan) -> None:
    world = plan.world
    if plan.on_trial and world.lacks_room(plan.current.name):
        plan.progress = plan.progress.replace(cluster_is_full=True)
    allowed = Bounds.of(plan.spec, is_full=plan.progress.cluster_is_full)
    least = allowed.least_serving
    if (stable := plan.stable) and not plan.is_sealed(stable) and stable.name != world.revision:
        least = min(least, world.serving(stable.name))  # It can start no more pods.
    bounds = Bounds(max(allowed.most_pods, least + least_room(plan)), least)
    live = {name: deployment.replicas for name, deployment in world.deployments.items()}
    if _is_leaving_the_upper_rungs(plan):
        plan.replicas, plan.selected, plan.split = live, world.selected, world.split
        plan.speculating = {name: it.speculating for name, it in world.deployments.items()}
        plan.carrying = {name for name, pods in plan.speculating.items() if pods}
        return
    wanted = with_replacements(plan, _wanted(plan, bounds), bounds)
    plan.split = wanted_split(plan, wanted)
    plan.selected = _selected(plan, wanted, bounds)
    plan.standby = standby_pods(plan, wanted)
    plan.replicas = _step_toward(plan, wanted, bounds)
    plan.replicas.pop(plan.discarded or "", None)
    plan.speculating = {
        name: min(it.speculating, plan.replicas.get(name, 0))
        for name, it in world.deployments.items()
        if name not in plan.seals
    }
    plan.pods_changing = any(
        _available(plan, name) != wanted.get(name, 0) or replicas != wanted.get(name, 0)
        for name, replicas in plan.replicas.items()
        if name not in plan.standby or world.selected in (None, name)
    ) or any(deployment.rolling for deployment in world.deployments.values())
    divide_pods(plan, wanted, bounds)
    evict(plan, allowed)
    _report_obstacles(plan, bounds)


def _available(plan: Plan, name: str) -> int:
    pods = plan.world.pods_of(name) if plan.on_trial and name == plan.current.name else ()
    return plan.world.serving(name) + sum(pod.is_between_turns for pod in pods)


def _is_leaving_the_upper_rungs(plan: Plan) -> bool:
    """Traffic moves last in a rollback, unless a pod holds up the rungs before it.

    A stock engine goes down the ladder by moving it.
    """
    return any(
        descent.goal is Rung.PRIOR_RELEASE
        and Rung.UNLOADED.is_below(descent.reached)
        and plan.seconds_since(descent.stepped_at) <= plan.spec.rollout.rung_deadline_seconds
        for revision in plan.sealed_revisions
        if (descent := revision.descent) and not plan.seals[revision.name].runtime.is_stock
    )


def _wanted(plan: Plan, bounds: Bounds) -> dict[str, int]:
    """The pods that each revision should end up with, the one that matters most first."""
    replicas, stable, current = plan.spec.replicas, plan.stable, plan.current
    canaries = canary_pods(plan, bounds)
    alone = min(replicas + canaries, bounds.most_pods)
    if stable is None:
        return _wanted_with_none_promoted(plan, alone)
    if current.name == stable.name or not plan.on_trial or not replicas:
        return {stable.name: alone}

    stages = plan.progress.stages
    exact = stages[-1].intended_weight * replicas / 100 if stages else 0
    share = math.floor(exact)
    # A route sends the candidate all of its weight, so its pods are rounded up.
    candidate = max(math.ceil(exact) if plan.spec.service.http_route else share, 1) + canaries
    if stages and stages[-1].intended_weight < 100:
        candidate = min(candidate, max(bounds.most_pods - 1, 1 + canaries))
    with_pods = set(filter(plan.world.replicas_of, plan.world.deployments))
    if current.name not in with_pods and with_pods - {stable.name}:
        return {stable.name: replicas, current.name: candidate}  # The others are replaced first.
    return {
        stable.name: min(replicas - share, bounds.most_pods - candidate),
        current.name: candidate,
    }


def _wanted_with_none_promoted(plan: Plan, alone: int) -> dict[str, int]:
    """Unless the revision in `spec` can take over, whatever serves goes on."""
    world, current = plan.world, plan.current
    is_sound = plan.is_sealed(current) and not current.faults
    if is_sound and not plan.latch_of(current):
        return {current.name: alone}
    able = [
        it
        for it in plan.revisions.values()
        if it.name in world.deployments and (plan.is_sealed(it) or world.serving(it.name))
        if world.replicas_of(it.name) or not (it.faults or plan.latch_of(it))
    ]

    def claim(it: Revision) -> tuple[bool, bool, int]:
        pods = world.replicas_of(it.name)
        return pods > 0, not plan.latch_of(it), pods

    holder = max(able, key=claim, default=None)
    if is_sound and not (holder and world.replicas_of(holder.name)):
        holder = current
    if holder and not plan.is_sealed(holder) and (is_sound or current.faults):
        plan.obstacles.append(seal_lost(holder))
        return {holder.name: min(world.serving(holder.name), plan.spec.replicas)}
    latch = plan.latch_of(holder) if holder else None
    if holder is None or not (latch and (latch.was_candidate or latch.rung is Rung.PRIOR_RELEASE)):
        return {holder.name: plan.spec.replicas} if holder else {}
    message = "it was rolled back, and no other revision is left: apply a sound bundle, or retry"
    plan.obstacles.append(Obstacle("NoPriorRelease", message, stalls=True))
    return {holder.name: min(world.replicas_of(holder.name), plan.spec.replicas)}


def _selected(plan: Plan, wanted: dict[str, int], bounds: Bounds) -> str | None:
    """Only the stable revision, unless a stage needs another or it cannot serve alone yet."""
    world, stable = plan.world, plan.stable
    shares_the_service = len(wanted) > 1 and not plan.spec.service.http_route
    if stable is None or (shares_the_service and plan.progress.stages):
        return None
    leaving = any(world.serving(name) for name in world.deployments.keys() - wanted.keys())
    is_alone = world.selected == stable.name and world.split is None
    needed = bounds.least_serving if leaving and not is_alone else 1
    return stable.name if world.serving(stable.name) >= max(needed, 1) else None


def _step_toward(plan: Plan, wanted: dict[str, int], bounds: Bounds) -> dict[str, int]:
    """One move: drop what the availability bound allows, then add what the surge bound allows."""
    world = plan.world
    # Revisions that are not wanted at all come first, to be the first to shrink.
    replicas = {name: world.replicas_of(name) for name in world.deployments if name not in wanted}
    replicas |= {name: world.replicas_of(name) for name in wanted}
    serving = {name: world.serving(name) if plan.reaches(name) else 0 for name in replicas}
    spare = max(sum(serving.values()) - bounds.least_serving, 0)
    for name, count in replicas.items():
        needed = max((wanted | plan.standby).get(name, 0), serving[name] - spare)
        replicas[name] = min(count, needed)
        spare -= max(serving[name] - replicas[name], 0)

    # Broken pods of the stable revision must not keep its fix from starting.
    first = next(iter(wanted), "")
    broken = sum(bool(_problem_of(plan, pod)) for pod in world.pods_of(first))
    leftovers = any(count for name, count in replicas.items() if name not in wanted)
    for name, count in wanted.items():
        if name != first and leftovers and not broken:
            continue  # Under one Service, a new candidate would share traffic with the old one.
        room = bounds.most_pods - sum(replicas.values()) + (broken if name != first else 0)
        room += sum(plan.standby.values())
        replicas[name] += max(min(count - replicas[name], room), 0)
    return replicas


def _problem_of(plan: Plan, pod: Pod) -> str | None:
    if pod.stopping:
        return None
    return pod.problem or ("it does not become ready" if _is_overdue(plan, pod) else None)


def _is_overdue(plan: Plan, pod: Pod) -> bool:
    patience = plan.spec.rollout.progress_deadline_seconds
    if pod.unready_since is None or pod.is_between_turns:
        return False
    return plan.seconds_since(pod.unready_since) > patience


def _report_obstacles(plan: Plan, bounds: Bounds) -> None:
    hint = " (spec.rollout.maxUnavailable allows no serving pod to make room)"
    hint *= bounds.least_serving == plan.spec.replicas
    for pod in plan.world.pods:
        if problem := _problem_of(plan, pod):
            message = f"pod {pod.name}: {problem}{hint * pod.is_unschedulable}"
            plan.obstacles.append(Obstacle("PodFailing", message, _is_overdue(plan, pod)))
        elif pod.report and pod.report.obstacle and not pod.stopping:
            message = f"pod {pod.name}: {pod.report.obstacle}"
            plan.obstacles.append(Obstacle("PodCannotSpeculate", message, stalls=True))
    for deployment in plan.world.deployments.values():
        if deployment.problem:
            waited = plan.seconds_since(deployment.problem_since or plan.now)
            is_overdue = waited > plan.spec.rollout.progress_deadline_seconds
            stalls = is_overdue or not deployment.is_over_quota
            message = deployment.problem + hint * deployment.is_over_quota
            plan.obstacles.append(Obstacle("PodsNotCreated", message, stalls))
    plan.obstacles += [Obstacle("WriteRefused", why, stalls=True) for why in plan.world.refusals]
