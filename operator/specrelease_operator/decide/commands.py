"""The annotations. Each is recorded in status and then removed, so it can be used again."""

from collections.abc import Callable, Iterable, Mapping

from specrelease_api.ladder import LADDER
from specrelease_api.names import ACKNOWLEDGED, COMMANDS, FORGET, PROMOTE, RETRY, ROLLBACK
from specrelease_api.revisions import latch_on, latches_named
from specrelease_api.status import Command
from specrelease_operator.decide.addressee import addressee, rung_asked_for
from specrelease_operator.decide.certification import passing_receipts
from specrelease_operator.decide.control_key import out_of_reach
from specrelease_operator.decide.latches import BY_HAND, lift, set_latch
from specrelease_operator.decide.plan import Notice, Plan
from specrelease_operator.decide.revisions import start_attempt
from specrelease_operator.decide.sealing import discard_seal

_REMEMBERED = 5
_VALUE_LIMIT = 64


class _Refused(Exception):
    pass


def obey_annotations(plan: Plan) -> None:
    annotations = plan.world.annotations
    given = _given(annotations)
    plan.commands = _with_removals(plan.commands, annotations)
    for key, value in waiting_commands(plan.commands, annotations).items():
        _obey(plan, key, value, winner=next(iter(given)))
    if given:
        plan.annotation_patch = dict.fromkeys(given) | {ACKNOWLEDGED: _stamp(plan.commands[-1])}


def waiting_commands(commands: Iterable[Command], annotations: Mapping[str, str]) -> dict[str, str]:
    """Without those that were recorded by an operator that stopped before it removed them."""
    recorded = {it.annotation for it in _with_removals(commands, annotations) if not it.removed}
    return {key: value for key, value in _given(annotations).items() if key not in recorded}


def _given(annotations: Mapping[str, str]) -> dict[str, str]:
    return {key: annotations[key][:_VALUE_LIMIT] for key in COMMANDS if key in annotations}


def _with_removals(commands: Iterable[Command], annotations: Mapping[str, str]) -> list[Command]:
    given, acknowledged = _given(annotations), annotations.get(ACKNOWLEDGED)
    return [
        it
        if it.removed or (given.get(it.annotation) == it.value and acknowledged != _stamp(it))
        else it.replace(removed=True)
        for it in commands
    ]


def _stamp(command: Command) -> str:
    return command.time.isoformat()


def _obey(plan: Plan, key: str, value: str, winner: str) -> None:
    try:
        if key != winner:
            raise _Refused(f"{winner} was given too, and takes precedence")
        accepted, message = True, _ACTIONS[key](plan, value)
    except _Refused as refusal:
        accepted, message = False, str(refusal)
    command = Command(
        annotation=key,
        value=value,
        revision=plan.world.revision,
        time=plan.now,
        accepted=accepted,
        message=message,
    )
    plan.commands = [*plan.commands, command][-_REMEMBERED:]
    reason = "CommandAccepted" if accepted else "CommandRefused"
    plan.notices.append(Notice(reason, f"{key}={value}: {message}", warning=not accepted))


def _rollback(plan: Plan, value: str) -> str:
    if (rung := rung_asked_for(value)) is None:
        raise _Refused(f"give true or a rung to go down to: {', '.join(LADDER[1:])}")
    world = plan.world
    meant = addressee(plan.before, world.in_spec, rung, follows_edit=world.rollback_follows_edit)
    if meant is None:
        raise _Refused(
            "nothing changes: the revision in spec is already out of the traffic. To go further "
            "back, put the serving bundle in spec first; to stop its speculation, give a rung"
        )
    revision = plan.revisions[meant.name]
    is_new = set_latch(plan, revision, rung, BY_HAND)
    latch, stored = plan.latch_of(revision), latch_on(meant, plan.before.latches)
    assert latch is not None
    if not is_new and stored is not None and stored.rung is latch.rung:
        nowhere = ", and there is no prior release" if rung.is_below(latch.rung) else ""
        held = f"revision {revision.name} is already held at {latch.rung}{nowhere}"
        raise _Refused(f"nothing changes: {held}")
    if revision.release_id is None:
        return f"revision {revision.name} will be held at {latch.rung} once it is sealed"
    return f"revision {revision.name} goes down to {latch.rung}"


def _retry(plan: Plan, value: str) -> str:
    _require_attempt(plan, value)
    if (revisions := out_of_reach(plan)) and not plan.progress.takes_new_key:
        plan.progress = plan.progress.replace(takes_new_key=True)
        return f"the pods of revision {', '.join(revisions)} are replaced; no latch is lifted"
    current, stable = plan.current, plan.stable
    latches = [latch for latch in plan.latches.values() if latch.holds(current)]
    is_stopped = latches or current.faults or plan.before.holds("Stalled")
    if not is_stopped and stable is not None and plan.latch_of(stable):
        raise _Refused(
            f"the revision in spec has nothing to lift. Revision {stable.name} is the latched "
            f"one: put its bundle back in spec and retry, or use {FORGET}={stable.name}"
        )
    if current.promoted_by and not latches:
        raise _Refused("it is promoted and not latched")
    has_never_run = not latches and _has_never_run(plan)
    lift(plan, latches, restored=current if current.promoted_by else None)
    plan.amend(current, faults=())
    start_attempt(plan)
    if current.promoted_by:
        plan.hand_over(current)
        return f"revision {current.name} is restored"
    if has_never_run:
        discard_seal(plan)
        return f"attempt {plan.attempt} starts from sealing"
    return f"attempt {plan.attempt} starts from the first stage"


def _has_never_run(plan: Plan) -> bool:
    current = plan.current
    if not plan.is_sealed(current) or current.succession:
        return False
    pods = plan.world.pods_of(current.name)
    is_failing = any(pod.problem for pod in pods) and not any(pod.ready for pod in pods)
    return is_failing and not passing_receipts(plan, current)


def _promote(plan: Plan, value: str) -> str:
    _require_attempt(plan, value)
    current, stored = plan.current, plan.before.revision(plan.world.revision)
    if current.faults or plan.latch_of(current):
        raise _Refused(f"it is rejected or latched; fix the bundle, or use {RETRY} first")
    if current.promoted_by:
        raise _Refused("it is already promoted")
    if stored is None or stored.release_id is None:
        raise _Refused("it is not sealed yet, so nobody has seen what would be promoted")
    plan.progress = plan.progress.replace(skip_stages=True, inconclusive=None)
    return "the remaining stages are skipped once it is certified"


def _forget(plan: Plan, value: str) -> str:
    if not (latches := latches_named(value, plan.latches.values())):
        raise _Refused("give the revision or the release ID of one latch")
    if any(latch.holds(plan.current) for latch in latches):
        raise _Refused(f"it holds the revision in spec; use {RETRY}")
    lift(plan, latches)
    return f"the latch on revision {latches[0].revision} is forgotten"


def _require_attempt(plan: Plan, value: str) -> None:
    """One that only this plan begins is not what the person saw."""
    if plan.attempt != plan.before.attempt:
        raise _Refused(f"attempt {plan.attempt} has only just begun; look at it, and ask again")
    if value.strip() != str(plan.attempt):
        raise _Refused(f"give the current attempt, which is {plan.attempt}")


_ACTIONS: dict[str, Callable[[Plan, str], str]] = {
    ROLLBACK: _rollback,
    RETRY: _retry,
    PROMOTE: _promote,
    FORGET: _forget,
}
