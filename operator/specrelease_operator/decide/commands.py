"""The three annotations. Each is recorded in status and then removed, so it can be used again."""

from collections.abc import Callable

from specrelease_api.compatibility import Fault
from specrelease_api.ladder import LADDER, Cause, Rung, Trigger, parse_rung
from specrelease_api.names import COMMANDS, PROMOTE, RETRY, ROLLBACK
from specrelease_api.status import Command, Revision
from specrelease_operator.decide.latches import set_latch
from specrelease_operator.decide.plan import Notice, Plan
from specrelease_operator.decide.revisions import start_attempt

WITHDRAWN_UNSEALED = "RolledBackBeforeSealing"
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
    plan.spent_annotations = list(given)
    plan.commands = [
        command.replace(removed=command.removed or given.get(command.annotation) != command.value)
        for command in plan.commands
    ]
    # These were recorded, but the operator stopped before it could remove them.
    recorded = {command.annotation for command in plan.commands if not command.removed}
    for key, value in given.items():
        if key not in recorded:
            _obey(plan, key, value, winner=next(iter(given)))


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

    outcomes = []
    if plan.current not in plan.sealed_revisions and not plan.current.faults:
        message = "rolled back by hand before it was sealed"
        fault = Fault(reason=WITHDRAWN_UNSEALED, field="", message=message)
        plan.amend(plan.current, faults=(fault,))
        plan.wants_seal_job = False
        outcomes.append(f"revision {plan.current.name} will not be sealed")

    if (revision := _addressee(plan, rung)) is not None:
        cause = Cause(
            trigger=Trigger.MANUAL, reason_code="ManualRollback", message="rolled back by hand"
        )
        if latch := set_latch(plan, revision, rung, cause):
            outcomes.append(f"revision {revision.name} goes down to {latch.rung}")
    return "; ".join(outcomes) or "nothing changes: it is already held that low"


def _addressee(plan: Plan, rung: Rung) -> Revision | None:
    """The revision in `spec`; once that is out of the way, a higher rung means the serving one."""
    current = plan.current
    if not current.faults and not plan.is_withdrawn(current):
        return current
    return None if rung is Rung.PRIOR_RELEASE else plan.stable


def _retry(plan: Plan, value: str) -> str:
    _require_attempt(plan, value)
    current = plan.current
    latch = plan.latch_of(current)
    if current.promoted_by and latch is None:
        raise _Refused("it is promoted and nothing holds it down")
    if not current.promoted_by and plan.is_withdrawn(current):
        plan.amend(current, succession=None)
    if latch is not None:
        del plan.latches[latch.release_id]
    plan.amend(current, faults=())
    start_attempt(plan)
    if current.promoted_by:
        plan.hand_over(current)
        return f"revision {current.name} is restored"
    return f"attempt {plan.attempt} starts from the first stage"


def _promote(plan: Plan, value: str) -> str:
    _require_attempt(plan, value)
    current = plan.current
    if current.faults or plan.latch_of(current):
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
