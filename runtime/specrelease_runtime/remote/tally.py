"""What a target has measured of its drafter."""

from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum


class AskOutcome(StrEnum):
    ANSWERED = "answered"
    TIMEOUT = "timeout"
    REFUSED = "refused"
    MALFORMED = "malformed"
    DISCONNECTED = "disconnected"


class Part(StrEnum):
    SERIALIZATION = "serialization"
    TRANSFER = "transfer"
    QUEUE = "queue"
    COMPUTE = "compute"


class Fate(StrEnum):
    """Of what was drafted for one request while its last drafts were being verified."""

    REUSED = "reused"
    INVALIDATED = "invalidated"
    CANCELLED = "cancelled"


@dataclass(slots=True)
class LinkTally:
    asks: Counter[str] = field(default_factory=Counter)
    lookaheads: Counter[str] = field(default_factory=Counter)
    rounds: Counter[str] = field(default_factory=Counter)
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(Part, 0.0))
    idle_seconds: float = 0.0
    stale: int = 0
    neighbours: int = 0
    is_connected: bool = False
    invalidation: float | None = None
    critical_invalidation: float | None = None
