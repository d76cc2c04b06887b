"""What the choice of depth has learnt, for the triggers and the metrics to read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from specrelease_pod.depth.decision import Decision, Why
from specrelease_pod.depth.load import LoadFit


class Utility(NamedTuple):
    mean: float
    lower: float
    upper: float


@dataclass(frozen=True, slots=True)
class Signals:
    load: LoadFit = field(default_factory=LoadFit)
    headroom_bytes: int = 0
    """What the memory ledger has left for drafts. Below 0, the reserve is breached."""
    drift: float | None = None
    """The median of recent round times over the profile's upper envelope. Above 1 is outside."""
    utility: Utility | None = None
    """The goodput of recent speculative rounds, over that of K=0 at the same shapes."""
    acceptance: tuple[float, ...] = ()
    """At each depth from 1, the chance that a draft which is reached is accepted."""
    acceptance_by_traffic: Mapping[tuple[str, str], float] = field(default_factory=dict)
    decision: Decision | None = None
    """The one in force."""
    decisions: Mapping[Why, int] = field(default_factory=dict)
