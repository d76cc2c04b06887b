"""What one run saw. All times are of the one clock that the sandbox shares with its host."""

from dataclasses import dataclass, field

from specrelease_api.control import LocalDisable
from specrelease_api.disable_event import DisableEventSpec
from specrelease_api.ladder import Rung
from specrelease_api.status import ReleaseStatus


@dataclass(frozen=True)
class Reply:
    """One stream, as its client received it."""

    began: float
    ended: float
    prompt: int
    release_id: str | None
    """None if the proxy found no pod to answer."""
    text: str = ""
    tokens: int = 0
    speculated: int = 0
    """Accepted drafts, and the tokens that took the place of rejected ones."""
    error: str | None = None


@dataclass(frozen=True)
class Scrape:
    pod: str
    began: float
    ended: float
    release_id: str
    rung: Rung
    drafts: float = 0
    broken: float = 0
    """Requests that failed, or whose connection was lost."""


@dataclass(frozen=True)
class Fault:
    kind: str
    time: float
    during: str
    """What the release was doing."""
    killed: str | None = None
    """The release ID of a pod that did not survive it."""


@dataclass
class Record:
    exposure: float
    at_depth_zero: dict[int, str] = field(default_factory=dict)
    replies: list[Reply] = field(default_factory=list)
    scrapes: list[Scrape] = field(default_factory=list)
    statuses: list[tuple[float, ReleaseStatus]] = field(default_factory=list)
    commands: list[tuple[float, str, str | None]] = field(default_factory=list)
    """Each with the release ID that was in `spec`."""
    edits: list[str] = field(default_factory=list)
    deleted: list[ReleaseStatus] = field(default_factory=list)
    """The status of each release that was deleted, with the events that it had yet to write."""
    faults: list[Fault] = field(default_factory=list)
    disables: list[tuple[str, LocalDisable]] = field(default_factory=list)
    """As the pods told whoever drilled them."""
    events: list[DisableEventSpec] = field(default_factory=list)
    replicas: int = 2
    serving_at_end: list[Scrape] = field(default_factory=list)
