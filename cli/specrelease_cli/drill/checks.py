"""What must be true after each kind of fault."""

import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from specrelease_api.control import LocalDisable
from specrelease_api.drill import LATE_RESULT, DrillAnswer, DrillOutcome
from specrelease_api.ladder import Rung, Trigger
from specrelease_api.reasons import REASONS
from specrelease_cli.drill.subjects import DrilledPod, Server

Expectation = tuple[bool, str]
_T = TypeVar("_T")

# Time for the operator to act, or for a pod to load a proposer or measure a profile again.
_PATIENCE_SECONDS = 120
_POLL_SECONDS = 0.2


def check(subject: Server | DrilledPod, fault: str, answer: DrillAnswer) -> Iterator[Expectation]:
    outcome = answer.outcome or DrillOutcome()
    yield outcome.noticed, "the fault was noticed"
    yield not outcome.failed_requests, "no request failed"
    if outcome.same_output is not None:
        yield outcome.same_output, "tokens and log-probabilities were as without the fault"
    if not outcome.noticed:
        return
    if fault == LATE_RESULT or REASONS[fault].trigger is Trigger.READINESS:
        yield not outcome.lowering_disables, "it was counted, and disabled nothing"
    if disable := outcome.disable:
        yield from _check_disable(subject, disable, outcome)
        if isinstance(subject, DrilledPod):
            yield _check_event(subject, disable, answer.release_id)
    if disable and disable.latches and isinstance(subject, DrilledPod):
        yield _check_latch(subject, answer.release_id)
    else:
        yield from _check_recovery(subject, disable, answer)


def _check_disable(
    subject: Server | DrilledPod, disable: LocalDisable, outcome: DrillOutcome
) -> Iterator[Expectation]:
    cause = disable.cause
    if cause.trigger is Trigger.CORRECTNESS:
        yield disable.latches, f"{subject} latched at once"
    if disable.lowers:
        yield outcome.lowering_disables == 1, f"it went down to {disable.state_after}, once"
        drafted, rounds = outcome.speculative_rounds_held, outcome.rounds_held
        yield not drafted, f"{drafted} of the {rounds} rounds that it then published had drafts"
    decision = cause.controller_decision_id
    is_kept = (cause.controller_decision or {}).get("id") == decision is not None
    yield is_kept, f"it kept the record of decision {decision}"
    observed, threshold = cause.observed_value, cause.threshold
    if observed is not None and threshold is not None:
        yield observed != threshold, f"it observed {observed:g}, past a threshold of {threshold:g}"


def _check_event(pod: DrilledPod, disable: LocalDisable, release_id: str) -> Expectation:
    cause = disable.cause.replace(pod=pod.name)

    def is_written() -> bool:
        events = [it for it in pod.release.events() if it.release_id == release_id]
        events = [it for it in events if it.reason_code == cause.reason_code]
        # Another pod may have written this window's readiness event.
        return any(
            not disable.lowers
            or (
                (it.pod, it.observed_value) == (pod.name, cause.observed_value)
                and it.controller_decision == cause.controller_decision
                and (disable.latches or it.failure_epoch == disable.number)
            )
            for it in events
        )

    return bool(_wait_for(is_written)), "the operator wrote its DisableEvent"


def _check_latch(pod: DrilledPod, release_id: str) -> Expectation:
    def confirmed_rung() -> Rung | None:
        status = pod.release.status()
        rungs = {latch.rung for latch in status.latches if latch.release_id == release_id}
        states = (it.state for it in status.revisions if it.release_id == release_id)
        return next((state for state in states if state in rungs), None)

    rung = _wait_for(confirmed_rung)
    return rung is not None, f"the release is latched{f' at {rung}' if rung else ''}, until a retry"


def _check_recovery(
    subject: Server | DrilledPod, disable: LocalDisable | None, answer: DrillAnswer
) -> Iterator[Expectation]:
    def enabled() -> DrillAnswer | None:
        now = subject.ask()
        return now if now.rung is Rung.ENABLED else None

    until = (disable.until if disable else None) or answer.time
    back = _wait_for(enabled, max(until - answer.time, 0))
    if disable and disable.until:
        seconds = f"{until - disable.time:.3g} s (occurrence {disable.occurrence})"
        yield bool(back and back.time >= until), f"it came back after its back-off of {seconds}"
    elif disable and disable.latches:
        yield back is not None, "the server lifted the drill's latch afterwards"
    else:
        yield back is not None, "it is at ENABLED"


def _wait_for(probe: Callable[[], _T], extra_seconds: float = 0) -> _T:
    deadline = time.monotonic() + extra_seconds + _PATIENCE_SECONDS
    while not (found := probe()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return found
