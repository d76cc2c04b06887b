"""The LogEntry: one thing that happened to a release. With its DisableEvents, they are its log."""

from datetime import datetime

from specrelease_api.findings import KeptReport
from specrelease_api.ladder import Rung
from specrelease_api.wire import Value

SERVING = "Serving"
"""The event that says what serves from then on."""


class Serving(Value):
    """A revision that has a ready pod behind the Service."""

    revision: str
    """Its name."""
    release_id: str | None = None
    """Its release ID."""
    promoted: bool
    """Whether it may speculate without limit."""
    held_at: Rung | None = None
    """The state that all of its pods are held at, once they have confirmed it."""

    def __str__(self) -> str:
        standing = "promoted" if self.promoted else "not promoted"
        return f"{self.revision} ({standing}{f', at {self.held_at}' if self.held_at else ''})"


class LogEntrySpec(Value):
    """One thing that happened to a release, or was done to it. Only the operator writes one, and it
    cannot be edited. A release's log is these and its DisableEvents, which `history` and the
    webhook show as the event Disabled."""

    time: datetime
    """When the operator saw it. Edits that it never saw apart are one entry."""
    sequence: int = 0
    """Orders the entries of one moment."""
    event: str
    """What happened. Applied: `spec` changed, other than `replicas`, `maxState` and
    `canary.paused`. Sealed, Rejected: the bundle was checked. Started: a stage began. Passed,
    Failed, Inconclusive, PromotedByHand, Stopped, Superseded: it ended. AwaitingApproval: a step
    began to wait for a person. TookOver: a revision became the stable one. Serving: other revisions
    are behind the Service, or one was promoted, held down or let up. Command, Refused: an
    annotation was answered. Held, Lifted: a Hold, `spec.maxState` or `spec.canary.paused` came into
    force or left it. Stalled: a person is needed for another cause."""
    revision: str
    """The revision that it happened to, or else the one in `spec`."""
    release_id: str | None = None
    """That revision's release ID, once it is sealed."""
    message: str
    """What happened, in words."""
    by: str | None = None
    """Who did it, where the API server vouches for the name."""
    reason: str | None = None
    """Why, in the words that came with it."""
    serving: tuple[Serving, ...] | None = None
    """With the event Serving, all that serves from then on."""
    report: KeptReport | None = None
    """With the end of a stage, what it had measured."""
