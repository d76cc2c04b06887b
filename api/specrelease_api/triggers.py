"""When speculation disables itself, how far down it goes, and when it comes back.

Some faults have no trigger. An unsupported sampler is only readiness, or a client could roll a
release back. A stale result is discarded before anything is visible. A pod loads one proposer and
verifies it against the seal, so no proposal is of unknown origin. A wrong mask, position or random
stream shows as CacheInvariantViolated or AuditMismatch, and an n-gram index that lags as
DraftCacheBehind. A shape with no CUDA graph runs the same kernels without one. The built-in engine
has no experts that could be slow.
"""

from typing import Annotated

from pydantic import AfterValidator, Field

from specrelease_api.ladder import LADDER, Cause, Rung, Trigger
from specrelease_api.wire import Input

_SAFE_RUNGS = LADDER[LADDER.index(Rung.TARGET_ONLY) :]
_DAY = 24 * 3600


def _check_safe(rung: Rung) -> Rung:
    if rung not in _SAFE_RUNGS:
        raise ValueError(f"a trigger goes down to one of {', '.join(_SAFE_RUNGS)}")
    return rung


SafeRung = Annotated[
    Rung,
    AfterValidator(_check_safe),
    Field(json_schema_extra={"enum": [rung.value for rung in _SAFE_RUNGS]}),
]


class Correctness(Input):
    """A failed check or audit. It latches at once, and cannot be switched off."""

    rung: SafeRung = Rung.PRIOR_RELEASE
    """Where the release is latched. After promotion it stops at UNLOADED, unless the prior release
    has the same target."""


class Capacity(Input):
    """A pod cannot afford to speculate."""

    rung: SafeRung = Rung.TARGET_ONLY
    """Where the pod is suspended, down to UNLOADED at most, and where a recurrence latches."""
    min_headroom_bytes: int = Field(0, ge=0)
    """The memory that must stay free, beyond the runtime's reserve and a round at K=0."""


class Performance(Input):
    """Speculation is too slow, or the pod too near saturation."""

    rung: SafeRung = Rung.TARGET_ONLY
    """Where it is suspended, down to UNLOADED at most, and where a recurrence latches."""
    max_tpot_seconds: float | None = Field(None, gt=0)
    """The objective for a request's mean time per output token. Only requests that used drafts
    count, with eight tokens after their first round's. Unset means none."""
    max_request_seconds: float | None = Field(None, gt=0)
    """The objective for the time from a request's arrival to its end. Only requests that used
    drafts count. Unset means none."""
    quantile: float = Field(0.95, ge=0.5, le=0.999)
    """The share of requests that must meet each objective. It is judged by a 95% upper bound over
    the latest 10 / (1 - quantile) requests, with no dwell: by default, the fifth miss in 200
    fires."""
    min_stability_margin: float = Field(0.02, ge=0, le=0.4)
    """The floor under the load model's stability margin. 0 switches this off."""
    max_profile_drift: float = Field(4, ge=1)
    """How many times the upper end of the profile's envelope that rounds may take. A busy neighbour
    alone can cause 2 to 3."""
    max_goodput_loss_percent: float = Field(10, ge=0, le=100)
    """How far a pod's speculative rounds may surely be behind K=0. 100 switches this off."""
    dwell_seconds: float = Field(60, ge=0, le=_DAY)
    """The time of rounds for which drift or a loss must last. Idle time does not count."""


class Readiness(Input):
    """A request runs at K=0 because something that it needs is not there."""

    window_seconds: int = Field(3600, ge=1, le=_DAY)
    """Each reason writes at most one DisableEvent for a revision in this time, whatever the number
    of pods."""


class Recovery(Input):
    """What follows a capacity or performance trigger. A suspended pod comes back once its back-off
    has passed, the reading is well clear and the operator has stored the cause. Restarting its
    container resets neither the count nor the back-off."""

    backoff_seconds: float = Field(30, gt=0, le=_DAY)
    """The first suspension. Each recurrence doubles it."""
    max_backoff_seconds: float = Field(600, gt=0, le=_DAY)
    """The longest suspension."""
    latch_after: int = Field(3, ge=1, le=100)
    """The occurrence of one reason in one pod, or of HoldbackBelowBaseline in a revision, that
    latches the release."""
    forget_after_seconds: float = Field(6 * 3600, gt=0, le=30 * _DAY)
    """The count starts again once a reason has stayed away this long after its suspension."""
    latch_on_load: bool = False
    """Also latch for reasons that traffic alone can bring about. Clients could then do it."""


class Triggers(Input):
    """The automatic disables. They stay armed after promotion; editing them starts no canary."""

    correctness: Correctness = Correctness()
    capacity: Capacity = Capacity()
    performance: Performance = Performance()
    readiness: Readiness = Readiness()
    recovery: Recovery = Recovery()
    max_pod_events_per_hour: int = Field(20, ge=1, le=200)
    """The most DisableEvents that one revision writes for disables of single pods. A DisableStorm
    Event says when it is reached, and metrics go on counting. The steps of a release's own rollback
    are always written."""

    def rung_for(self, cause: Cause) -> Rung:
        rungs = {Trigger.CAPACITY: self.capacity.rung, Trigger.PERFORMANCE: self.performance.rung}
        return rungs.get(cause.trigger, self.correctness.rung)
