"""The rungs between full speculation and the prior release, and the reasons to go down."""

from enum import StrEnum

from specrelease_api.wire import Json, Value


class Rung(StrEnum):
    ENABLED = "ENABLED"
    DRAINING = "DRAINING"
    TARGET_ONLY = "TARGET_ONLY"
    PROPOSER_QUIESCED = "PROPOSER_QUIESCED"
    UNLOADED = "UNLOADED"
    PRIOR_RELEASE = "PRIOR_RELEASE"

    def is_below(self, other: "Rung") -> bool:
        return LADDER.index(self) > LADDER.index(other)


LADDER = tuple(Rung)


def lowest(*rungs: Rung) -> Rung:
    return max(rungs, key=LADDER.index)


def highest(*rungs: Rung) -> Rung:
    return min(rungs, key=LADDER.index)


def steps_down(start: Rung, end: Rung) -> list[tuple[Rung, Rung]]:
    """Each (before, after) on the way from `start` to `end`; none unless `end` is lower."""
    return [(LADDER[i], LADDER[i + 1]) for i in range(LADDER.index(start), LADDER.index(end))]


def parse_rung(text: str) -> Rung | None:
    """A rung as a person types it: any letter case, with `-` or `_`."""
    return Rung.__members__.get(text.strip().upper().replace("-", "_"))


class Trigger(StrEnum):
    CORRECTNESS = "Correctness"
    GATE = "Gate"
    MANUAL = "Manual"
    CAPACITY = "Capacity"
    PERFORMANCE = "Performance"
    READINESS = "Readiness"


class Scope(StrEnum):
    REQUEST = "Request"
    POD = "Pod"
    RELEASE = "Release"


class Cause(Value):
    """Why speculation was disabled."""

    trigger: Trigger
    """The kind of trigger that fired."""
    reason_code: str
    """A stable name for the cause, in CamelCase."""
    message: str
    """The cause in words."""
    observed_value: float | None = None
    """What was measured. The runbook says what, for each reason code."""
    threshold: float | None = None
    """The limit that the measurement crossed."""
    profile_generation: str | None = None
    """The profile that the depth controller was using."""
    controller_decision_id: str | None = None
    """The last choice of depth before the disable."""
    controller_decision: Json | None = None
    """That choice's record, kept here because a rollback may delete the pod."""
    pod: str | None = None
    """The pod that raised the cause, if one did."""
    drill: bool | None = None
    """Set if a drill injected the fault."""
