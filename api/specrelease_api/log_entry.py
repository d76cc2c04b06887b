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
    """The rung that all of its pods are held at, once they have confirmed it."""

    def __str__(self) -> str:
        standing = "promoted" if self.promoted else "not promoted"
        return f"{self.revision} ({standing}{f', at {self.held_at}' if self.held_at else ''})"


class LogEntrySpec(Value):
    """One thing that happened to a release, or was done to it."""

    time: datetime
    """When the operator saw it."""
    sequence: int = 0
    """Orders the entries of one moment."""
    event: str
    """What happened, in CamelCase."""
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
