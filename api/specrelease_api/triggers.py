"""When speculation disables itself, how far down it goes, and when it comes back."""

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
    """Where the release is latched."""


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
    """The objective for a request's mean time per output token. Unset means none."""
    max_request_seconds: float | None = Field(None, gt=0)
    """The objective for the time from a request's arrival to its end. Unset means none."""
    quantile: float = Field(0.95, ge=0.5, le=0.999)
    """The share of requests that must meet each objective."""
    min_stability_margin: float = Field(0.02, ge=0, le=0.4)
    """The floor under the load model's stability margin. 0 switches this off."""
    max_profile_drift: float = Field(4, ge=1)
    """How many times the upper end of the profile's envelope that rounds may take."""
    max_goodput_loss_percent: float = Field(10, ge=0, le=100)
    """How far a pod's speculative rounds may surely be behind K=0. 100 switches this off."""
    dwell_seconds: float = Field(60, ge=0, le=_DAY)
    """The time of rounds for which drift or a loss must last."""


class Readiness(Input):
    """A request runs at K=0 because something that it needs is not there."""

    window_seconds: int = Field(3600, ge=1, le=_DAY)
    """Each reason writes at most one DisableEvent in this time."""


class Recovery(Input):
    """What follows a capacity or performance trigger."""

    backoff_seconds: float = Field(30, gt=0, le=_DAY)
    """The first suspension. Each recurrence doubles it."""
    max_backoff_seconds: float = Field(600, gt=0, le=_DAY)
    """The longest suspension."""
    latch_after: int = Field(3, ge=1, le=100)
    """The occurrence of one reason that latches the release."""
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
    """The most DisableEvents that one revision writes for disables of single pods."""

    def rung_for(self, cause: Cause) -> Rung:
        rungs = {Trigger.CAPACITY: self.capacity.rung, Trigger.PERFORMANCE: self.performance.rung}
        return rungs.get(cause.trigger, self.correctness.rung)
