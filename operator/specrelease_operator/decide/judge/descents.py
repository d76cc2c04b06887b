"""Walks each revision down to its ceiling, as fast as its pods confirm and no faster."""

from dataclasses import replace

from specrelease_api.ladder import Cause, Rung, highest, steps_down
from specrelease_api.ledger import Descent
from specrelease_api.status import Revision
from specrelease_operator.decide.judge.disables import record_step, record_untold_causes
from specrelease_operator.decide.rungs import ceiling, rung_of
from specrelease_operator.decide.state import State

# Proxies learn of a pod's leaving on their own, and cannot be asked whether they have.
PROXY_LAG_SECONDS = 1


def descend(state: State) -> State:
    for revision in state.revisions.values():
        goal, cause = ceiling(state, revision)
        can_have_pods = revision.release_id or state.world.pods_of(revision.name)
        if cause is None or not can_have_pods:
            state = state.with_ledger_of(revision, descent=None)
        else:
            state = _step(_aim(state, revision, goal), revision, cause)
        state = state.with_revision(
            revision, state=_rung(state, revision) if can_have_pods else None
        )
    return record_untold_causes(state)


def _aim(state: State, revision: Revision, goal: Rung) -> State:
    """A new descent begins, unless one to `goal` is under way."""
    descent = state.descent_of(revision)
    if descent is not None and descent.goal is goal and not _is_belied(state, revision, descent):
        return state
    start = highest(revision.state or Rung.UNLOADED, _confirmed(state, revision), goal)
    epoch = state.failure_epoch + 1
    descent = Descent(goal=goal, reached=start, failure_epoch=epoch, stepped_at=state.now)
    return replace(state, failure_epoch=epoch).with_ledger_of(revision, descent=descent)


def _step(state: State, revision: Revision, cause: Cause) -> State:
    if (descent := state.descent_of(revision)) is None or descent.finished:
        return state
    confirmed = _confirmed(state, revision)
    if confirmed is Rung.UNLOADED and _has_left_traffic(state, revision):
        descent = descent.replace(left_traffic_at=descent.left_traffic_at or state.now)
        if state.seconds_since(descent.left_traffic_at or state.now) >= PROXY_LAG_SECONDS:
            confirmed = Rung.PRIOR_RELEASE
    for step in steps_down(descent.reached, highest(confirmed, descent.goal)):
        state = record_step(state, revision, cause, step)
        descent = descent.replace(reached=step[1], stepped_at=state.now)
    return state.with_ledger_of(revision, descent=descent)


def _rung(state: State, revision: Revision) -> Rung:
    """The one that status gives for the revision."""
    pods, descent = state.world.pods_of(revision.name), state.descent_of(revision)
    rungs = (pod.report.rung if pod.report else rung_of(pod, state.ledger) for pod in pods)
    reported = highest(Rung.UNLOADED, *rungs)
    if descent is None:
        return reported
    if not descent.finished:
        return highest(reported, descent.reached)
    # With no pods, it left the traffic at the rung that was asked for.
    has_left = descent.goal is Rung.PRIOR_RELEASE or not (pods or state.is_stable(revision))
    return descent.goal if has_left else reported


def _is_belied(state: State, revision: Revision, descent: Descent) -> bool:
    """Whether it has ended, and yet pods that were restored or taken back are above its goal."""
    if not descent.finished:
        return False
    goal, deadline = highest(descent.goal, Rung.UNLOADED), state.spec.rollout.rung_deadline_seconds
    for pod in state.world.pods_of(revision.name):
        has_spoken = pod.report or pod.dialled_seconds > deadline
        is_above = goal.is_below(pod.report.rung if pod.report else rung_of(pod, state.ledger))
        if (has_spoken and is_above) or (descent.goal is Rung.PRIOR_RELEASE and not pod.stopping):
            return True
    return False


def _confirmed(state: State, revision: Revision) -> Rung:
    pods = state.world.pods_of(revision.name)
    drafters = state.world.drafter_rung(revision.name)
    return highest(drafters, *(rung_of(pod, state.ledger) for pod in pods))


def _has_left_traffic(state: State, revision: Revision) -> bool:
    world, stable = state.world, state.stable
    if stable is None or not state.is_withdrawn(revision) or world.replicas_of(revision.name):
        return False
    replaced = world.serving(stable.name) > 0 or state.spec.replicas == 0
    return replaced and all(pod.stopping for pod in world.pods_of(revision.name))
