"""The annotations. Each is recorded in status and then removed, so it can be used again."""

from collections.abc import Callable
from dataclasses import replace

from specrelease_api.commands import (
    addressee,
    given_commands,
    rung_asked_for,
    waiting_commands,
    with_removals,
)
from specrelease_api.ladder import LADDER
from specrelease_api.names import FORGET, PROMOTE, RETRY, ROLLBACK
from specrelease_api.reasons import BY_HAND
from specrelease_api.revisions import latch_on, latches_named
from specrelease_api.status import Command
from specrelease_operator.decide.judge.latches import lift, set_latch
from specrelease_operator.decide.judge.revisions import hand_over, start_attempt
from specrelease_operator.decide.judge.sealing import discard_seal
from specrelease_operator.decide.receipts import passing_receipts
from specrelease_operator.decide.state import State

_REMEMBERED = 5


class _Refused(Exception):
    pass


def obey_annotations(state: State) -> State:
    annotations = state.world.annotations
    if not state.world.out_of_reach:
        state = state.with_ledger(takes_new_key=False)  # What a retry allowed is done.
    state = replace(state, commands=with_removals(state.commands, annotations))
    for key, value in waiting_commands(state.commands, annotations).items():
        state = _obey(state, key, value, winner=next(iter(given_commands(annotations))))
    return state


def _obey(state: State, key: str, value: str, winner: str) -> State:
    try:
        if key != winner:
            raise _Refused(f"{winner} was given too, and takes precedence")
        accepted, (state, message) = True, _ACTIONS[key](state, value)
    except _Refused as refusal:
        accepted, message = False, str(refusal)
    command = Command(
        annotation=key,
        value=value,
        revision=state.world.revision,
        time=state.now,
        accepted=accepted,
        message=message,
    )
    state = replace(state, commands=(*state.commands, command)[-_REMEMBERED:])
    reason = "CommandAccepted" if accepted else "CommandRefused"
    return state.with_notice(reason, f"{key}={value}: {message}", warning=not accepted)


def _rollback(state: State, value: str) -> tuple[State, str]:
    if (rung := rung_asked_for(value)) is None:
        raise _Refused(f"give true or a rung to go down to: {', '.join(LADDER[1:])}")
    world = state.world
    meant = addressee(state.before, world.in_spec, rung, follows_edit=world.rollback_follows_edit)
    if meant is None:
        raise _Refused(
            "nothing changes: the revision in spec is already out of the traffic. To go further "
            "back, put the serving bundle in spec first; to stop its speculation, give a rung"
        )
    revision, latches = state.revisions[meant.name], state.latches
    state = set_latch(state, revision, rung, BY_HAND)
    latch, stored = state.latch_of(revision), latch_on(meant, state.before.latches)
    assert latch is not None
    if state.latches == latches and stored is not None and stored.rung is latch.rung:
        nowhere = ", and there is no prior release" if rung.is_below(latch.rung) else ""
        held = f"revision {revision.name} is already held at {latch.rung}{nowhere}"
        raise _Refused(f"nothing changes: {held}")
    if revision.release_id is None:
        return state, f"revision {revision.name} will be held at {latch.rung} once it is sealed"
    return state, f"revision {revision.name} goes down to {latch.rung}"


def _retry(state: State, value: str) -> tuple[State, str]:
    _require_attempt(state, value)
    if (revisions := state.world.out_of_reach) and not state.ledger.takes_new_key:
        state = state.with_ledger(takes_new_key=True)
        return (
            state,
            f"the pods of revision {', '.join(revisions)} are replaced; no latch is lifted",
        )
    current, stable = state.current, state.stable
    latches = [latch for latch in state.latches.values() if latch.holds(current)]
    is_stopped = latches or current.faults or state.before.holds("Stalled")
    if not is_stopped and stable is not None and state.latch_of(stable):
        raise _Refused(
            f"the revision in spec has nothing to lift. Revision {stable.name} is the latched "
            f"one: put its bundle back in spec and retry, or use {FORGET}={stable.name}"
        )
    if current.promoted_by and not latches:
        raise _Refused("it is promoted and not latched")
    has_never_run = not latches and _has_never_run(state)
    state = lift(state, latches, restored=current if current.promoted_by else None)
    state = start_attempt(state.with_revision(current, faults=()))
    if current.promoted_by:
        return hand_over(state, current), f"revision {current.name} is restored"
    if has_never_run:
        return discard_seal(state), f"attempt {state.attempt} starts from sealing"
    return state, f"attempt {state.attempt} starts from the first stage"


def _has_never_run(state: State) -> bool:
    current = state.current
    if not state.is_sealed(current) or current.succession:
        return False
    pods = state.world.pods_of(current.name)
    is_failing = any(pod.problem for pod in pods) and not any(pod.ready for pod in pods)
    return is_failing and not passing_receipts(state, current)


def _promote(state: State, value: str) -> tuple[State, str]:
    _require_attempt(state, value)
    current, stored = state.current, state.before.revision(state.world.revision)
    if current.faults or state.latch_of(current):
        raise _Refused(f"it is rejected or latched; fix the bundle, or use {RETRY} first")
    if current.promoted_by:
        raise _Refused("it is already promoted")
    if stored is None or stored.release_id is None:
        raise _Refused("it is not sealed yet, so nobody has seen what would be promoted")
    state = state.with_progress(skip_stages=True, inconclusive=None)
    return state, "the remaining stages are skipped once it is certified"


def _forget(state: State, value: str) -> tuple[State, str]:
    if not (latches := latches_named(value, state.latches.values())):
        raise _Refused("give the revision or the release ID of one latch")
    if any(latch.holds(state.current) for latch in latches):
        raise _Refused(f"it holds the revision in spec; use {RETRY}")
    state = lift(state, latches)
    return state, f"the latch on revision {latches[0].revision} is forgotten"


def _require_attempt(state: State, value: str) -> None:
    """One that only this pass begins is not what the person saw."""
    if state.attempt != state.before.attempt:
        raise _Refused(f"attempt {state.attempt} has only just begun; look at it, and ask again")
    if value.strip() != str(state.attempt):
        raise _Refused(f"give the current attempt, which is {state.attempt}")


_ACTIONS: dict[str, Callable[[State, str], tuple[State, str]]] = {
    ROLLBACK: _rollback,
    RETRY: _retry,
    PROMOTE: _promote,
    FORGET: _forget,
}
