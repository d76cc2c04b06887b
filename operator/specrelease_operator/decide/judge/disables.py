"""Makes every DisableEvent. `act/outbox.py` writes them, once status holds them.

Each step of a descent has one, which carries its cause. A cause that no step carries, such as one
pod's own suspension, has one of its own.
"""

from dataclasses import replace
from datetime import UTC, datetime

from specrelease_api.control import LocalDisable
from specrelease_api.disable_event import DisableEventSpec
from specrelease_api.ladder import Cause, Rung, Scope, Trigger
from specrelease_api.ledger import Recorded, UntoldCause
from specrelease_api.status import Revision
from specrelease_operator.decide.rungs import ceiling
from specrelease_operator.decide.state import State

_HOUR = 3600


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


def record_local_disable(state: State, revision: Revision, pod: str, it: LocalDisable) -> State:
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


def expire_records(state: State, revision: Revision) -> State:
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
