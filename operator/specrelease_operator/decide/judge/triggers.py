"""What follows a trigger: a latch, a suspension that lifts by itself, or only a record."""

from datetime import timedelta

from specrelease_api.backoff import hold_for
from specrelease_api.control import LocalDisable
from specrelease_api.ladder import Cause, Rung, highest
from specrelease_api.status import Revision, Suspension
from specrelease_operator.decide.judge.disables import expire_records, record_local_disable
from specrelease_operator.decide.judge.latches import set_latch
from specrelease_operator.decide.rungs import suspension_of
from specrelease_operator.decide.state import State


def spread_local_disables(state: State) -> State:
    """Record what pods did by themselves, and spread whatever latches."""
    for revision in [it for it in state.revisions.values() if it.release_id]:
        state = expire_records(state, revision)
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
    return record_local_disable(state, revision, pod, disable)
