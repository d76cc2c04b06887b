"""The Hold: what keeps releases where they are, from outside the fields that Git owns."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated, Self

from pydantic import Field, ValidationError

from specrelease_api.ladder import Rung
from specrelease_api.wire import DnsLabel, Input, Json, Rule, RuledInput

LONGEST_REASON = 500
PROMOTION = "Promotion"
"""The step after the last stage. No stage can have this name."""
_Words = Annotated[str, Field(max_length=LONGEST_REASON)]


class HoldType(StrEnum):
    STOP = "Stop"
    PAUSE = "Pause"
    FREEZE = "Freeze"
    APPROVAL = "Approval"


class Signature(Input):
    """Who did something, and why."""

    by: _Words | None = None
    """A user's name. The chart's admission policy lets each give only their own."""
    reason: _Words | None = None
    """Why, in words."""


class HoldSpec(Signature, RuledInput):
    """Keeps releases from speculating, or from going on, until it is lifted or deleted."""

    rules = (
        Rule(
            "maxState is for a Stop, from DRAINING down to UNLOADED",
            "!has(self.maxState) || (self.type == 'Stop' "
            "&& !(self.maxState in ['ENABLED', 'PRIOR_RELEASE']))",
            lambda it: (
                it.max_state is None
                or (it.type == "Stop" and it.max_state not in ("ENABLED", "PRIOR_RELEASE"))
            ),
        ),
        Rule(
            "stage is for an Approval",
            "!has(self.stage) || self.type == 'Approval'",
            lambda it: it.stage is None or it.type == "Approval",
        ),
        Rule(
            "it must start before it ends",
            "!has(self.starts) || !has(self.ends) || self.starts < self.ends",
            lambda it: not (it.starts and it.ends) or it.starts < it.ends,
        ),
    )

    type: HoldType
    """Stop works as `spec.maxState` does, and Pause as `spec.canary.paused`. In a Freeze nothing
    starts or advances. Approval makes one step of each attempt wait for a person."""
    release: DnsLabel | None = None
    """Unset means every release in the namespace, or for a ClusterHold in the cluster."""
    max_state: Rung | None = None
    """The highest state under a Stop. Unset means TARGET_ONLY."""
    stage: DnsLabel | None = None
    """The stage that needs approval to begin. Unset, or where a release has no such stage, the
    promotion does."""
    starts: datetime | None = None
    """Unset means at once."""
    ends: datetime | None = None
    """Unset means never."""
    lifted: Signature | None = None
    """Once this is set it holds nothing. Unlike a deletion, it can say who lifted it and why."""


class Hold(HoldSpec):
    """A Hold or a ClusterHold, or the field of `spec` that does the same."""

    name: str
    """Such as `Hold/incident` or `spec.maxState`."""

    @classmethod
    def of(cls, stored: Json) -> Self:
        """One that cannot be read is there to hold something back, so it counts as a Stop."""
        spec, name = stored["spec"], f"{stored['kind']}/{stored['metadata']['name']}"
        try:
            return cls.model_validate(spec | {"name": name}, extra="ignore")
        except ValidationError:
            kept = {key: spec[key] for key in ("release", "lifted") if key in spec}
            stop = {"name": name, "type": HoldType.STOP, "reason": "it cannot be read"}
            return cls.model_validate(kept | stop, extra="ignore")

    @property
    def rung(self) -> Rung:
        return (self.max_state or Rung.TARGET_ONLY) if self.type is HoldType.STOP else Rung.ENABLED

    @property
    def is_in_spec(self) -> bool:
        return self.name.startswith("spec.")

    @property
    def effect(self) -> str:
        if self.is_in_spec:
            return f"{self.name} is {self.max_state or 'set'}"
        words = {
            HoldType.STOP: f"stops it at {self.rung}",
            HoldType.PAUSE: "pauses it",
            HoldType.FREEZE: "freezes it",
            HoldType.APPROVAL: f"asks for approval of {step_in_words(self.stage or PROMOTION)}",
        }
        until = f" until {self.ends:%Y-%m-%d %H:%M %Z}" if self.ends else ""
        return f"{self.name} {words[self.type]}{until}"

    def __str__(self) -> str:
        signed = ": ".join(filter(None, (self.by, self.reason)))
        return f"{self.effect} ({signed})" if signed else self.effect

    def covers(self, release: str) -> bool:
        return self.release in (None, release)

    def is_in_force(self, now: datetime) -> bool:
        has_ended = self.lifted is not None or (self.ends is not None and self.ends <= now)
        return not has_ended and (self.starts or now) <= now


def step_in_words(step: str) -> str:
    return "the promotion" if step == PROMOTION else f"stage {step}"
