"""The DisableEvent: one step down the ladder, and why."""

from datetime import datetime

from specrelease_api.ladder import Cause, Rung, Scope


class DisableEventSpec(Cause):
    """One step down the ladder, and why it was taken. Each step of a rollback writes one, and so
    does a disable of one pod or request, within the bounds of `spec.triggers`. It cannot be edited,
    and outlives its release for as long as the chart's `disableEvents` says."""

    release_id: str
    """The sealed bundle that was disabled."""
    revision: str
    """Its revision."""
    attempt: int
    """The release's attempt at the time."""
    scope: Scope
    """How far the disable reached."""
    failure_epoch: int
    """Shared by the steps of one disable. The pod's own count where the scope is not Release."""
    state_before: Rung
    """The state that was left."""
    state_after: Rung
    """The state that the pods confirmed."""
    time: datetime
    """When it was confirmed."""
    last_speculative_round_time: datetime | None = None
    """When any of the revision's pods last published a round with drafts."""

    def continues(self, earlier: "DisableEventSpec") -> bool:
        """Whether both are steps of one descent, for one cause."""
        same = ("scope", "release_id", "failure_epoch", "reason_code", "pod")
        return all(getattr(self, name) == getattr(earlier, name) for name in same)
