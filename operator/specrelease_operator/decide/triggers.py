"""What follows a trigger: a latch, a suspension that lifts by itself, or only a record."""

from datetime import UTC, datetime, timedelta

from specrelease_api.backoff import hold_for
from specrelease_api.control import LocalDisable
from specrelease_api.disable_event import DisableEventSpec
from specrelease_api.ladder import Cause, Rung, Scope, Trigger, highest
from specrelease_api.status import Recorded, Revision, Suspension
from specrelease_operator.decide.latches import set_latch
from specrelease_operator.decide.plan import Notice, Obstacle, Plan

_HOUR = 3600


def take_local_disables(plan: Plan) -> None:
    """Record what pods did by themselves, and spread whatever latches."""
    for name in [it.name for it in plan.revisions.values() if it.release_id]:
        _forget_old_records(plan, plan.revisions[name])
        for pod in plan.world.pods_of(name):
            for disable in pod.report.disables if pod.report else ():
                _take(plan, plan.revisions[name], pod.name, disable)
        _tell_of_suspensions(plan, plan.revisions[name])


def trip(plan: Plan, revision: Revision, cause: Cause) -> None:
    """A performance trigger for all of a revision's pods: suspend them, or latch a recurrence."""
    if plan.latch_of(revision) or suspension_of(plan, revision):
        return
    last = revision.suspension
    history = (last.count, plan.seconds_since(last.until)) if last else ()
    hold = hold_for(cause, plan.spec.triggers, *history)
    rung, count, seconds = hold.rung, hold.occurrence, hold.seconds
    if seconds is None:
        _latch(plan, revision, hold.cause)
        return
    until = plan.now + timedelta(seconds=seconds)
    plan.amend(revision, suspension=Suspension(rung=rung, cause=cause, count=count, until=until))
    message = f"Revision {revision.name} is suspended at {rung} for {seconds:g} s: {cause.message}"
    plan.notices.append(Notice(cause.reason_code, message, warning=True))
    _tell_of_suspensions(plan, plan.revisions[revision.name])


def suspension_of(plan: Plan, revision: Revision) -> Suspension | None:
    """The one in force. It outlasts its time until the pods have confirmed its rung."""
    suspension, descent = revision.suspension, revision.descent
    if suspension is None:
        return None
    # A descent that is ordered long after it has lifted has another cause.
    latest = suspension.until + timedelta(seconds=plan.spec.rollout.rung_deadline_seconds)
    is_ours = descent and descent.goal is suspension.rung and descent.stepped_at <= latest
    unconfirmed = descent and is_ours and not descent.finished
    return suspension if plan.now < suspension.until or unconfirmed else None


def _latch(plan: Plan, revision: Revision, cause: Cause) -> None:
    set_latch(plan, revision, plan.spec.triggers.rung_for(cause), cause)
    plan.amend(revision, suspension=None)


def _take(plan: Plan, revision: Revision, pod: str, disable: LocalDisable) -> None:
    cause = disable.cause.replace(pod=pod)
    if disable.latches:
        if plan.latch_of(revision) is None:
            # The pod may have come back and fallen again since status last saw it.
            plan.amend(
                revision, state=highest(disable.state_before, revision.state or Rung.UNLOADED)
            )
        _latch(plan, revision, cause)
        latch = plan.latch_of(revision)
        if latch and (latch.cause.pod, latch.cause.reason_code) == (pod, cause.reason_code):
            if latch not in (*plan.before.latches, *plan.untold_latches):
                plan.untold_latches.append(latch)  # Its object was stored, and no status.
            return  # The descent's own events carry this cause.
    record = Recorded(
        pod=pod,
        failure_epoch=disable.number,
        trigger=cause.trigger,
        reason_code=cause.reason_code,
        time=plan.now,
    )
    if not _admit(plan, revision, record):
        return
    plan.disable_events.append(
        DisableEventSpec(
            **dict(cause),
            release_id=revision.release_id or "",
            revision=revision.name,
            attempt=plan.attempt,
            scope=Scope.POD if disable.scope is Scope.RELEASE else disable.scope,
            failure_epoch=disable.number,
            state_before=disable.state_before,
            state_after=disable.state_after,
            time=datetime.fromtimestamp(disable.time, UTC),
        )
    )


def _admit(plan: Plan, revision: Revision, record: Recorded) -> bool:
    """Whether it gets a DisableEvent. Readiness, which clients can cause, crowds nothing out."""
    recent, most = revision.recorded, plan.spec.triggers.max_pod_events_per_hour
    if any((it.pod, it.failure_epoch) == (record.pod, record.failure_epoch) for it in recent):
        return False
    if record.trigger is Trigger.READINESS:
        if any(it.reason_code == record.reason_code for it in recent):
            return False
    else:
        written = sum(it.trigger is not Trigger.READINESS for it in recent)
        if written >= most:
            return False
        if written + 1 == most:
            message = (
                f"Pods of revision {revision.name} have written {most} DisableEvents in an hour; "
                "more are only counted, in specrelease_local_disables_total"
            )
            plan.notices.append(Notice("DisableStorm", message, warning=True))
    plan.amend(revision, recorded=(*recent, record))
    return True


def _forget_old_records(plan: Plan, revision: Revision) -> None:
    windows = {Trigger.READINESS: plan.spec.triggers.readiness.window_seconds}
    recent = (
        record
        for record in revision.recorded
        if plan.seconds_since(record.time) < windows.get(record.trigger, _HOUR)
    )
    plan.amend(revision, recorded=tuple(recent))


def _tell_of_suspensions(plan: Plan, revision: Revision) -> None:
    """As an obstacle, a suspension is in status, and keeps the reconciler awake for its end."""
    if plan.latch_of(revision):
        return
    held = [
        f"{pod.name} ({pod.report.suspended_for})"
        for pod in plan.world.pods_of(revision.name)
        if pod.report and pod.report.suspended_for
    ]
    if suspension := suspension_of(plan, revision):
        until = f"{suspension.until:%H:%M:%S} UTC"
        message = f"revision {revision.name} is suspended until {until}: {suspension.cause.message}"
    elif held:
        more = f" and {len(held) - 3} more" if held[3:] else ""
        message = f"speculation is suspended in {', '.join(held[:3])}{more}"
    else:
        return
    plan.obstacles.append(Obstacle("Suspended", message, stalls=False))
