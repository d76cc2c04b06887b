"""What follows a trigger: a latch, a suspension or only a record, and every DisableEvent.

Each step of a descent has an event, which carries its cause. A cause that no step carries, such as
one pod's own suspension, has one of its own. `act/outbox.py` writes them, once status holds them.
"""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

from specrelease_api.backoff import hold_for
from specrelease_api.control import LocalDisable
from specrelease_api.disable_event import DisableEventSpec
from specrelease_api.ladder import Cause, Rung, Scope, Trigger, highest
from specrelease_api.ledger import Recorded, UntoldCause
from specrelease_api.status import Revision, Suspension
from specrelease_operator.decide.judge.latches import set_latch
from specrelease_operator.decide.rungs import ceiling, suspension_of
from specrelease_operator.decide.state import State

_HOUR = 3600


def spread_local_disables(state: State) -> State:
    """Record what pods did by themselves, and spread whatever latches."""
    for revision in [it for it in state.revisions.values() if it.release_id]:
        state = _expire_records(state, revision)
        for pod in state.world.pods_of(revision.name):
            for disable in pod.report.disables if pod.report else ():
                state = _spread(state, state.revisions[revision.name], pod.name, disable)
    return state


def trip(state: State, revision: Revision, cause: Cause) -> State:
    """A performance trigger for all of a revision's pods: suspend them, or latch a recurrence."""
    if state.latch_of(revision) or suspension_of(state, revision):
        return state
    last = revision.suspension
    history = (last.count, state.seconds_since(last.until)) if last else ()
    hold = hold_for(cause, state.spec.triggers, *history)
    rung, count, seconds = hold.rung, hold.occurrence, hold.seconds
    if seconds is None:
        return _latch(state, revision, hold.cause)
    until = state.now + timedelta(seconds=seconds)
    suspension = Suspension(rung=rung, cause=cause, count=count, until=until)
    state = state.with_revision(revision, suspension=suspension)
    message = f"Revision {revision.name} is suspended at {rung} for {seconds:g} s: {cause.message}"
    return state.with_notice(cause.reason_code, message, warning=True)


def _latch(state: State, revision: Revision, cause: Cause) -> State:
    state = set_latch(state, revision, state.spec.triggers.rung_for(cause), cause)
    return state.with_revision(revision, suspension=None)


def _spread(state: State, revision: Revision, pod: str, disable: LocalDisable) -> State:
    if disable.latches:
        if state.latch_of(revision) is None:
            # The pod may have come back and fallen again since status last saw it.
            rung = highest(disable.state_before, revision.state or Rung.UNLOADED)
            state = state.with_revision(revision, state=rung)
        state = _latch(state, revision, disable.cause.replace(pod=pod))
        latch = state.latch_of(revision)
        on_record = [it.cause for it in state.before.latches]
        on_record += [it.cause for it in state.ledger.untold]
        is_its_own = latch and (latch.cause.pod, latch.cause.reason_code) == (
            pod,
            disable.cause.reason_code,
        )
        if latch and is_its_own and latch.cause in on_record:
            return state  # The descent's own events carry this cause.
    return _record_local_disable(state, revision, pod, disable)


def record_step(state: State, revision: Revision, cause: Cause, step: tuple[Rung, Rung]) -> State:
    """Of the whole revision, with what its pods last did."""
    reports = [pod.report for pod in state.world.pods_of(revision.name) if pod.report]
    latest = max(reports, key=lambda report: report.last_speculative_round or 0, default=None)
    if latest is not None and cause.pod is None:
        cause = cause.replace(
            profile_generation=latest.profile_generation,
            controller_decision_id=latest.controller_decision_id,
            controller_decision=latest.controller_decision,
        )
    epoch = (
        descent.failure_epoch if (descent := state.descent_of(revision)) else state.failure_epoch
    )
    last_round = latest.last_speculative_round if latest else None
    return _record(state, revision, cause, Scope.RELEASE, epoch, step, state.now, last_round)


def record_untold_causes(state: State) -> State:
    """A latch's cause waits for a step that will carry it. Failing that, it stands alone."""
    waiting = []
    for untold in state.ledger.untold:
        revision = state.revisions.get(untold.revision)
        if revision is None or any(_carries(event, untold) for event in state.disable_events):
            continue
        descent, rung = state.descent_of(revision), revision.state or Rung.UNLOADED
        if descent and not descent.finished and ceiling(state, revision)[1] == untold.cause:
            waiting.append(untold)
        else:
            state = record_step(state, revision, untold.cause, (rung, rung))
    return state.with_ledger(untold=tuple(waiting))


def _record_local_disable(state: State, revision: Revision, pod: str, it: LocalDisable) -> State:
    """Once, and within limits. Readiness, which clients can cause, crowds nothing out."""
    recent, cause = state.ledger.of(revision.name).recorded, it.cause.replace(pod=pod)
    if any((known.pod, known.number) == (pod, it.number) for known in recent):
        return state
    if cause.trigger is Trigger.READINESS:
        if any(known.reason_code == cause.reason_code for known in recent):
            return state
    else:
        most = state.spec.triggers.max_pod_events_per_hour
        written = sum(known.trigger is not Trigger.READINESS for known in recent)
        if written >= most:
            return state
        if written + 1 == most:
            message = (
                f"Pods of revision {revision.name} have written {most} DisableEvents in an hour; "
                "more are only counted, in specrelease_local_disables_total"
            )
            state = state.with_notice("DisableStorm", message, warning=True)
    recorded = Recorded(
        pod=pod,
        number=it.number,
        trigger=cause.trigger,
        reason_code=cause.reason_code,
        time=state.now,
    )
    state = state.with_ledger_of(revision, recorded=(*recent, recorded))
    scope, step = Scope.POD if it.latches else it.scope, (it.state_before, it.state_after)
    time = datetime.fromtimestamp(it.time, UTC)
    return _record(state, revision, cause, scope, it.number, step, time)


def _expire_records(state: State, revision: Revision) -> State:
    windows = {Trigger.READINESS: state.spec.triggers.readiness.window_seconds}
    recent = (
        known
        for known in state.ledger.of(revision.name).recorded
        if state.seconds_since(known.time) < windows.get(known.trigger, _HOUR)
    )
    return state.with_ledger_of(revision, recorded=tuple(recent))


def _carries(event: DisableEventSpec, untold: UntoldCause) -> bool:
    told = event.scope, event.release_id, event.reason_code, event.pod
    return told == (Scope.RELEASE, untold.release_id, untold.cause.reason_code, untold.cause.pod)


def _record(
    state: State,
    revision: Revision,
    cause: Cause,
    scope: Scope,
    epoch: int,
    step: tuple[Rung, Rung],
    time: datetime,
    last_round: float | None = None,
) -> State:
    event = DisableEventSpec(
        **dict(cause),
        release_id=revision.release_id or "",
        revision=revision.name,
        attempt=state.attempt,
        scope=scope,
        failure_epoch=epoch,
        state_before=step[0],
        state_after=step[1],
        time=time,
        last_speculative_round_time=datetime.fromtimestamp(last_round, UTC) if last_round else None,
    )
    return replace(state, disable_events=(*state.disable_events, event))
