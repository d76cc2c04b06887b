"""Back off, then latch: the one rule for what follows a trigger, in a pod and in the operator."""

import math
from dataclasses import dataclass

from specrelease_api.ladder import Cause, Rung, Trigger, highest
from specrelease_api.reasons import Reason
from specrelease_api.triggers import Triggers

_BY_LOAD = {(it.trigger, it.value) for it in Reason if it.by_load}


@dataclass(frozen=True, slots=True)
class Hold:
    """A suspension, or a latch."""

    cause: Cause
    rung: Rung
    occurrence: int
    seconds: float | None
    """The back-off. None for a latch, which only a person lifts."""


def hold_for(
    cause: Cause, triggers: Triggers, last_occurrence: int = 0, quiet_seconds: float = math.inf
) -> Hold:
    """`quiet_seconds` have passed since the end of the last occurrence's back-off."""
    recovery, rung = triggers.recovery, triggers.rung_for(cause)
    if cause.trigger is Trigger.CORRECTNESS:
        return Hold(cause, rung, 1, None)
    count = last_occurrence + 1 if quiet_seconds < recovery.forget_after_seconds else 1
    may_latch = recovery.latch_on_load or (cause.trigger, cause.reason_code) not in _BY_LOAD
    if may_latch and count >= recovery.latch_after:
        message = f"{cause.message}; latched at occurrence {count}"
        return Hold(cause.replace(message=message), rung, count, None)
    seconds = min(
        recovery.backoff_seconds * 2.0 ** min(count - 1, 64), recovery.max_backoff_seconds
    )
    return Hold(cause, highest(rung, Rung.UNLOADED), count, seconds)
