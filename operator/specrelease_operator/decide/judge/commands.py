"""The annotations. Each is recorded in status and then removed, so it can be used again."""

from collections.abc import Callable
from dataclasses import replace

from specrelease_api.commands import (
    addressee,
    given_commands,
    one_step_back,
    rung_asked_for,
    signature_of,
    spelt,
    waiting_commands,
    with_removals,
)
from specrelease_api.holds import PROMOTION, HoldType, Signature, step_in_words
from specrelease_api.ladder import LADDER, Rung
from specrelease_api.names import APPROVE, COMMANDS, FORGET, PROMOTE, RESTART, RETRY, ROLLBACK, UNDO
from specrelease_api.reasons import BY_HAND
from specrelease_api.revisions import (
    is_withdrawn,
    latch_on,
    latches_named,
    line_of,
    revisions_named,
)
from specrelease_api.status import Command, Revision
from specrelease_operator.decide.judge.approvals import ask_approval
from specrelease_operator.decide.judge.latches import lift, set_latch
from specrelease_operator.decide.judge.revisions import hand_over, start_attempt
from specrelease_operator.decide.judge.sealing import discard_seal
from specrelease_operator.decide.receipts import passing_receipts
from specrelease_operator.decide.state import State

_REMEMBERED = len(COMMANDS)  # One write may bring them all. The log keeps the rest.
_LEAST_APPROVED_DIGITS = 12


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
        **dict(_signature(state, key)),
    )
    state = replace(state, commands=(*state.commands, command)[-_REMEMBERED:])
    reason = "CommandAccepted" if accepted else "CommandRefused"
    return state.with_notice(reason, f"{key}={value}: {message}", warning=not accepted)


def _signature(state: State, key: str) -> Signature:
    annotations = state.world.annotations
    return signature_of(annotations, spelt(key, annotations[key]), is_vouched=state.world.vouches)


def _rollback(state: State, value: str) -> tuple[State, str]:
    if (rung := rung_asked_for(value)) is None:
        raise _Refused(f"give true or a state to go down to: {', '.join(LADDER[1:])}")
    world = state.world
    meant = addressee(state.before, world.in_spec, rung, follows_edit=world.rollback_follows_edit)
    if meant is None:
        raise _Refused(
            "nothing changes: the revision in spec is already out of the traffic. To go further "
            "back, put the serving bundle in spec first; to stop its speculation, give a state"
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


def _undo(state: State, value: str) -> tuple[State, str]:
    """It goes by the stored status, which is what the person saw."""
    _require_attempt(state, str(state.attempt))
    before, goal = state.before, _goal_of_undo(state, value)
    line = line_of(before.revisions, before.latches)
    later = line[: line.index(goal)] if goal in line else line[:1]
    current = state.current
    is_out = current.faults or is_withdrawn(current, before.latches)
    named = {it.name: state.revisions[it.name] for it in (*[current] * (not is_out), *later)}
    if not (skipped := [it for it in named.values() if not it.is_twin_of(goal)]):
        raise _Refused(f"nothing changes: revision {goal.name} already serves alone")
    if goal not in line:
        _require_no_freeze(state)
        state = hand_over(state, goal)
    cause = BY_HAND.replace(message=f"undone by hand, back to revision {goal.name}")
    for revision in skipped:
        state = set_latch(state, revision, Rung.PRIOR_RELEASE, cause, sparing=goal)
    latched = ", ".join(it.name for it in skipped)
    return state, f"it goes back to revision {goal.name}, and latches {latched}"


def _goal_of_undo(state: State, value: str) -> Revision:
    before = state.before
    sound = [
        it
        for it in before.revisions
        if (it.succession or it.promoted_by) and state.is_sealed(it) and not state.is_withdrawn(it)
    ]
    if value.strip().lower() == "true":
        found = [it for it in sound if it == one_step_back(before)]
        problem = "the revision in spec is out of the traffic already, or has none before it"
    else:
        found = revisions_named(value, sound)
        problem = f"{value} does not name one revision that was promoted and is not rolled back"
    if len(found) != 1:
        raise _Refused(f"{problem}; name one of: {', '.join(it.name for it in sound) or 'none'}")
    return found[0]


def _approve(state: State, value: str) -> tuple[State, str]:
    """Only what the stored status showed as waiting, so none can come with what it approves."""
    world, identity = state.world, state.current.release_id or ""
    if not world.vouches:
        raise _Refused("without the chart's admission policy, anyone who steers could approve")
    _require_attempt(state, str(state.attempt))
    if (step := state.progress.awaits_approval) is None or not state.on_trial:
        raise _Refused("nothing waits for approval")
    digits, _, attempt = value.strip().removeprefix("sha256:").partition("/")
    if len(digits) < _LEAST_APPROVED_DIGITS or not identity.startswith(f"sha256:{digits}"):
        raise _Refused(f"give the release ID that waits, which is {identity}")
    if attempt != str(state.attempt):  # A template's edit keeps the ID.
        raise _Refused(f"give the attempt that waits too: {identity}/{state.attempt}")
    if world.applied_by and _signature(state, APPROVE).by == world.applied_by:
        raise _Refused("whoever applied it cannot approve it")
    state = state.with_progress(approved=step, awaits_approval=None)
    return state, f"{step_in_words(step)} is approved for {identity}"


def _restart(state: State, value: str) -> tuple[State, str]:
    if value.strip().lower() != "true":
        raise _Refused("give true")
    if not (running := [it for it in state.sealed_revisions if state.world.replicas_of(it.name)]):
        raise _Refused("nothing changes: it has no pods")
    if state.world.out_of_reach:
        raise _Refused(f"some of its pods have another control key; use {RETRY}")
    for revision in running:
        state = state.with_revision(revision, restarted_at=state.now)
    return state, f"the pods of revision {', '.join(it.name for it in running)} are replaced"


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
    if current.promoted_by:
        _require_no_freeze(state)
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
    _require_no_freeze(state)
    if (step := state.progress.awaits_approval) not in (None, PROMOTION):
        raise _Refused(f"stage {step} waits for approval, which must not come to mean more")
    state = state.with_progress(skip_stages=True, inconclusive=None)
    approved = " and approved" * bool(ask_approval(state, PROMOTION).progress.awaits_approval)
    return state, f"the remaining stages are skipped once it is certified{approved}"


def _forget(state: State, value: str) -> tuple[State, str]:
    if not (latches := latches_named(value, state.latches.values())):
        raise _Refused("give the revision or the release ID of one latch")
    if any(latch.holds(state.current) for latch in latches):
        raise _Refused(f"it holds the revision in spec; use {RETRY}")
    if any(latch.holds(revision) for latch in latches for revision in state.line):
        _require_no_freeze(state)
    state = lift(state, latches)
    return state, f"the latch on revision {latches[0].revision} is forgotten"


def _require_no_freeze(state: State) -> None:
    if freeze := state.hold(HoldType.FREEZE):
        raise _Refused(str(freeze))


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
    UNDO: _undo,
    APPROVE: _approve,
    RESTART: _restart,
}
