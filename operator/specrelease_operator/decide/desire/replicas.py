"""How many pods each revision has, and which of them get requests."""

import math
from dataclasses import replace

from specrelease_api.ladder import Rung
from specrelease_api.receipts import lowest_in_place
from specrelease_api.status import Revision
from specrelease_operator.decide.control import control_of
from specrelease_operator.decide.desire.eviction import evictions, with_replacements
from specrelease_operator.decide.judge.sealing import is_discarding
from specrelease_operator.decide.placement import Bounds, Placement
from specrelease_operator.decide.state import State
from specrelease_operator.world import Pod, Split


def place_pods(state: State) -> Placement:
    world, bounds = state.world, bounds_of(state)
    if is_leaving_the_upper_rungs(state):
        speculating = {name: it.speculating for name, it in world.deployments.items()}
        live = _retained(state, {name: it.replicas for name, it in world.deployments.items()})
        carrying = frozenset(name for name, pods in speculating.items() if pods)
        return Placement(world.selected, world.split, live, speculating, carrying=carrying)
    wanted = with_replacements(state, _wanted(state, bounds), bounds)
    placed = Placement(
        _selected(state, wanted, bounds), _split(state, wanted), standby=_standby(state, wanted)
    )
    replicas = _retained(state, _step_toward(state, placed, wanted, bounds))
    if is_discarding(state):
        replicas.pop(world.revision, None)
    speculating = {
        name: min(it.speculating, replicas.get(name, 0))
        for name, it in world.deployments.items()
        if name not in state.seals
    }
    placed = replace(placed, replicas=replicas, speculating=speculating)
    placed = replace(placed, is_changing=_is_changing(state, placed, wanted))
    for revision in (it for it in state.sealed_revisions if it.name in replicas):
        control = control_of(state, state.seals[revision.name])
        placed = control.divide(state, revision, placed, bounds, stays=revision.name in wanted)
    return replace(placed, evictions=evictions(state, placed, _allowed(state)))


def bounds_of(state: State) -> Bounds:
    allowed, stable = _allowed(state), state.stable
    least = allowed.least_serving
    if stable and not state.is_sealed(stable) and stable.name != state.world.revision:
        least = min(least, state.world.serving(stable.name))  # It can start no more pods.
    room = control_of(state, state.bundle).least_room(state)
    return Bounds(max(allowed.most_pods, least + room), least)


def _allowed(state: State) -> Bounds:
    return Bounds.of(state.spec, is_full=state.progress.cluster_is_full)


def _retained(state: State, replicas: dict[str, int]) -> dict[str, int]:
    """A forgotten revision keeps its Deployment only while that has pods."""
    return {name: pods for name, pods in replicas.items() if pods or name in state.revisions}


def _is_changing(state: State, placed: Placement, wanted: dict[str, int]) -> bool:
    return any(
        _available(state, name) != wanted.get(name, 0) or replicas != wanted.get(name, 0)
        for name, replicas in placed.replicas.items()
        if name not in placed.standby or state.world.selected in (None, name)
    ) or any(deployment.rolling for deployment in state.world.deployments.values())


def _available(state: State, name: str) -> int:
    pods = state.world.pods_of(name) if state.on_trial and name == state.current.name else ()
    return state.world.serving(name) + sum(pod.is_between_turns for pod in pods)


def is_leaving_the_upper_rungs(state: State) -> bool:
    """Traffic moves last in a rollback, unless a pod holds up the rungs before it.

    Under Restart, a revision goes down the ladder by moving it.
    """
    return any(
        descent.goal is Rung.PRIOR_RELEASE
        and state.seconds_since(descent.stepped_at) <= state.spec.rollout.rung_deadline_seconds
        for revision in state.sealed_revisions
        if (descent := state.descent_of(revision))
        and control_of(state, state.seals[revision.name]).is_in_place
        and lowest_in_place(state.seals[revision.name], state.receipts).is_below(descent.reached)
    )


def _wanted(state: State, bounds: Bounds) -> dict[str, int]:
    """The pods that each revision should end up with, the one that matters most first."""
    replicas, stable, current = state.spec.replicas, state.stable, state.current
    canaries = control_of(state, state.bundle).canary_pods(state, bounds)
    alone = min(replicas + canaries, bounds.most_pods)
    if stable is None:
        return _wanted_with_none_promoted(state, alone)
    if current.name == stable.name or not state.on_trial or not replicas:
        return {stable.name: alone}
    if not state.may_start_pods:
        return {stable.name: replicas}

    stages = state.progress.stages
    exact = stages[-1].intended_weight * replicas / 100 if stages else 0
    share = math.floor(exact)
    # A route sends the candidate all of its weight, so its pods are rounded up.
    candidate = max(math.ceil(exact) if state.spec.service.http_route else share, 1) + canaries
    if stages and stages[-1].intended_weight < 100:
        candidate = min(candidate, max(bounds.most_pods - 1, 1 + canaries))
    with_pods = set(filter(state.world.replicas_of, state.world.deployments))
    if current.name not in with_pods and with_pods - {stable.name}:
        return {stable.name: replicas, current.name: candidate}  # The others are replaced first.
    return {
        stable.name: min(replicas - share, bounds.most_pods - candidate),
        current.name: candidate,
    }


def _wanted_with_none_promoted(state: State, alone: int) -> dict[str, int]:
    if (holder := holder_of(state)) is None:
        return {}
    if holder == state.current and _is_sound(state) and not state.latch_of(holder):
        return {holder.name: alone}
    if has_lost_its_seal(state, holder):
        return {holder.name: min(state.world.serving(holder.name), state.spec.replicas)}
    if is_rolled_back(state, holder):
        return {holder.name: min(state.world.replicas_of(holder.name), state.spec.replicas)}
    return {holder.name: state.spec.replicas}


def holder_of(state: State) -> Revision | None:
    """With none promoted, whatever serves goes on, unless the revision in `spec` can take over."""
    world, current = state.world, state.current
    if _is_sound(state) and not state.latch_of(current) and state.may_start_pods:
        return current
    able = [
        it
        for it in state.revisions.values()
        if it.name in world.deployments and (state.is_sealed(it) or world.serving(it.name))
        if world.replicas_of(it.name) or not (it.faults or state.latch_of(it))
    ]

    def claim(it: Revision) -> tuple[bool, bool, int]:
        pods = world.replicas_of(it.name)
        return pods > 0, not state.latch_of(it), pods

    holder = max(able, key=claim, default=None)
    has_pods = holder and world.replicas_of(holder.name)
    return current if _is_sound(state) and not has_pods else holder


def has_lost_its_seal(state: State, holder: Revision) -> bool:
    """And no seal that is on its way will take its place."""
    return not state.is_sealed(holder) and (_is_sound(state) or bool(state.current.faults))


def is_rolled_back(state: State, holder: Revision) -> bool:
    latch = state.latch_of(holder)
    return latch is not None and (latch.was_candidate or latch.rung is Rung.PRIOR_RELEASE)


def _is_sound(state: State) -> bool:
    return state.is_sealed(state.current) and not state.current.faults


def _selected(state: State, wanted: dict[str, int], bounds: Bounds) -> str | None:
    """Only the stable revision, unless a stage needs another or it cannot serve alone yet."""
    world, stable = state.world, state.stable
    shares_the_service = len(wanted) > 1 and not state.spec.service.http_route
    if stable is None or (shares_the_service and state.progress.stages):
        return None
    leaving = any(world.serving(name) for name in world.deployments.keys() - wanted.keys())
    is_alone = world.selected == stable.name and world.split is None
    needed = bounds.least_serving if leaving and not is_alone else 1
    return stable.name if world.serving(stable.name) >= max(needed, 1) else None


def _split(state: State, wanted: dict[str, int]) -> Split | None:
    """The candidate's exact share of requests, where the release names an HTTPRoute.

    The release's Service then selects the stable revision alone, and a second one the candidate.
    With no split the second selects what the first does, so no weight leads to an empty Service.
    """
    stages, candidate = state.progress.stages, state.current.name
    if not state.spec.service.http_route or len(wanted) < 2 or not stages:
        return None
    percent = stages[-1].intended_weight
    stage = next((it for it in state.spec.canary.stages if it.name == stages[-1].name), None)
    if stage is None or stage.weight is None:
        one_pod = 100 / sum(wanted.values())
        percent = max(min(percent, 100 - one_pod), one_pod)
    # Pods that are still starting must not leave their share to the ready ones.
    percent = min(percent, 100 * state.world.serving(candidate) / state.spec.replicas)
    return Split(candidate, round(percent, 2)) if percent else None


def _standby(state: State, wanted: dict[str, int]) -> dict[str, int]:
    """The prior release's pods, kept for a while after a promotion so that a rollback is quick.

    They are outside the Service and the surge, and yield to any pod that needs their place.
    """
    world, stable, seconds = state.world, state.stable, state.spec.rollout.keep_prior_seconds
    if stable is None or len(wanted) > 1 or (since := stable.took_over_at) is None:
        return {}
    prior = next((it for it in state.line if it.release_id != stable.release_id), None)
    if prior is None or state.seconds_since(since) >= seconds or world.lacks_room(stable.name):
        return {}
    pods = min(world.replicas_of(prior.name), state.spec.replicas)
    return {prior.name: pods} if pods else {}


def _step_toward(
    state: State, placed: Placement, wanted: dict[str, int], bounds: Bounds
) -> dict[str, int]:
    """One move: drop what the availability bound allows, then add what the surge bound allows."""
    world = state.world
    # Revisions that are not wanted at all shrink first, and of those the ones that never took over.
    proven = {name for name, it in state.revisions.items() if it.succession}
    unwanted = sorted((it for it in world.deployments if it not in wanted), key=proven.__contains__)
    replicas = {name: world.replicas_of(name) for name in unwanted}
    replicas |= {name: world.replicas_of(name) for name in wanted}
    serving = {name: world.serving(name) if placed.reaches(world, name) else 0 for name in replicas}
    spare = max(sum(serving.values()) - bounds.least_serving, 0)
    for name, count in replicas.items():
        needed = max({**wanted, **placed.standby}.get(name, 0), serving[name] - spare)
        replicas[name] = min(count, needed)
        spare -= max(serving[name] - replicas[name], 0)

    # Broken pods of the stable revision must not keep its fix from starting.
    first = next(iter(wanted), "")
    broken = sum(bool(problem_with(state, pod)) for pod in world.pods_of(first))
    leftovers = any(count for name, count in replicas.items() if name not in wanted)
    for name, count in wanted.items():
        if name != first and leftovers and not broken:
            continue  # Under one Service, a new candidate would share traffic with the old one.
        room = bounds.most_pods - sum(replicas.values()) + (broken if name != first else 0)
        room += sum(placed.standby.values())
        replicas[name] += max(min(count - replicas[name], room), 0)
    return replicas


def problem_with(state: State, pod: Pod) -> str | None:
    if pod.stopping:
        return None
    late = "it does not become ready; if it is still loading, allow more in its startupProbe"
    return pod.problem or (late if is_overdue(state, pod) else None)


def is_overdue(state: State, pod: Pod) -> bool:
    return not pod.is_between_turns and state.has_waited_too_long(pod)
