"""The three annotations. Each is recorded in status and then removed, so it can be used again."""

from collections.abc import Callable

from specrelease_api.ladder import LADDER, Rung, lowest, parse_rung
from specrelease_api.names import ACKNOWLEDGED, COMMANDS, PROMOTE, RETRY, ROLLBACK
from specrelease_api.status import Command, Revision
from specrelease_operator.decide.latches import BY_HAND, set_latch
from specrelease_operator.decide.plan import Notice, Plan
from specrelease_operator.decide.revisions import start_attempt

_REMEMBERED = 5
_VALUE_LIMIT = 64


class _Refused(Exception):
    pass


def obey_annotations(plan: Plan) -> None:
    given = {
        key: plan.world.annotations[key][:_VALUE_LIMIT]
        for key in COMMANDS
        if key in plan.world.annotations
    }
    acknowledged = plan.world.annotations.get(ACKNOWLEDGED)
    plan.commands = [
        command.replace(removed=True)
        if given.get(command.annotation) != command.value or acknowledged == _stamp(command)
        else command
        for command in plan.commands
    ]
    # These were recorded, but the operator stopped before it could remove them.
    recorded = {command.annotation for command in plan.commands if not command.removed}
    for key, value in given.items():
        if key not in recorded:
            _obey(plan, key, value, winner=next(iter(given)))
    if given:
        plan.annotation_patch = dict.fromkeys(given) | {ACKNOWLEDGED: _stamp(plan.commands[-1])}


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
    rung = Rung.PRIOR_RELEASE if value.strip().lower() == "true" else parse_rung(value)
    if rung is None or rung is Rung.ENABLED:
        raise _Refused(f"give true or a rung to go down to: {', '.join(LADDER[1:])}")

    revision = _addressee(plan, rung)
    if revision is not None and revision not in plan.sealed_revisions:
        rung = lowest(rung, revision.rollback_once_sealed or rung)
        plan.amend(revision, rollback_once_sealed=rung)
        return f"revision {revision.name} will be held at {rung} once it is sealed"
    if revision is not None and (latch := set_latch(plan, revision, rung, BY_HAND)):
        return f"revision {revision.name} goes down to {latch.rung}"
    return "nothing changes: it is already held that low"


def _addressee(plan: Plan, rung: Rung) -> Revision | None:
    """The revision in `spec`; once that is out of the way, a higher rung means the serving one."""
    current = plan.current
    withdrawn = plan.is_withdrawn(current) or current.rollback_once_sealed is Rung.PRIOR_RELEASE
    if not current.faults and not withdrawn:
        return current
    return None if rung is Rung.PRIOR_RELEASE else plan.stable


def _retry(plan: Plan, value: str) -> str:
    _require_attempt(plan, value)
    current = plan.current
    latch = plan.latch_of(current)
    if current.promoted_by and latch is None:
        raise _Refused("it is promoted and not latched")
    if not current.promoted_by and plan.is_withdrawn(current):
        plan.amend(current, succession=None)
    plan.latches = {
        identity: other
        for identity, other in plan.latches.items()
        if other != latch and other.revision != current.name
    }
    plan.amend(current, faults=(), rollback_once_sealed=None)
    start_attempt(plan)
    if current.promoted_by:
        plan.hand_over(current)
        return f"revision {current.name} is restored"
    return f"attempt {plan.attempt} starts from the first stage"


def _promote(plan: Plan, value: str) -> str:
    _require_attempt(plan, value)
    current = plan.current
    if current.faults or current.rollback_once_sealed or plan.latch_of(current):
        raise _Refused(f"it is rejected or latched; fix the bundle, or use {RETRY} first")
    if current.promoted_by:
        raise _Refused("it is already promoted")
    plan.progress = plan.progress.replace(skip_stages=True)
    return "the remaining stages are skipped once it is certified"


def _require_attempt(plan: Plan, value: str) -> None:
    if value.strip() != str(plan.attempt):
        raise _Refused(f"give the current attempt, which is {plan.attempt}")


_ACTIONS: dict[str, Callable[[Plan, str], str]] = {
    ROLLBACK: _rollback,
    RETRY: _retry,
    PROMOTE: _promote,
}
