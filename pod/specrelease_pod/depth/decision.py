"""One choice of depth with all that led to it, and the bounded log of them.

A record has an ID such as `adaptive-412-k5`, the profile's generation, the demand, the price, and
for every depth its tokens, seconds and their bounds, or why it was refused.
"""

import time
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

LISTED, RECENT, KEPT = 32, 1024, 64


class Why(StrEnum):
    CONFIGURED = "configured"
    """The policy names the depth."""
    BEST = "best"
    HELD = "held"
    """Another depth scored better, but not by enough or not for long enough."""
    PROBE = "probe"
    CROWDED = "crowded"
    """The batch is near its cap or the pod is saturated, and no gain is shown there."""
    MEMORY = "memory"
    UNSUPPORTED = "unsupported"
    """The shape is outside the profile."""
    NO_PROFILE = "no_profile"


class Demand(NamedTuple):
    """A round's ordinary work, and the room that it leaves."""

    batch: int
    """Requests that are decoding."""
    context: int = 0
    """Their mean length."""
    prompt_rows: int = 0
    room: int = 1 << 30
    """The draft rows that the memory ledger allows."""
    crowded: bool = False


class Candidate(NamedTuple):
    """One action. Tokens and rows are the whole batch's."""

    depth: int
    refused: Why | None = None
    draft_rows: float = 0.0
    tokens: float = 0.0
    tokens_lower: float = 0.0
    seconds: float = 0.0
    seconds_upper: float = 0.0

    @property
    def score(self) -> float:
        return self.tokens_lower / self.seconds_upper


class DepthChoice(NamedTuple):
    depth: int
    why: Why
    price: float = 0.0
    """The least chance of acceptance for which a draft's row is worth verifying."""
    candidates: tuple[Candidate, ...] = ()
    token_variance: float | None = None
    """Of what a request commits in a round, when it has `depth` drafts."""


@dataclass(frozen=True, slots=True)
class Decision:
    id: str
    time: float
    profile_generation: str | None
    demand: Demand
    choice: DepthChoice

    def to_json(self) -> dict[str, Any]:
        candidates = [_camel(it._asdict()) for it in self.choice.candidates]
        return {
            "id": self.id,
            "time": self.time,
            "profileGeneration": self.profile_generation,
            "demand": _camel(self.demand._asdict()),
            **_camel(self.choice._asdict()),
            "candidates": candidates,
        }


class DecisionLog:
    def __init__(self, policy: str) -> None:
        self.counts: Counter[Why] = Counter()
        self._policy = policy
        self._total = 0
        self._recent: deque[Decision] = deque(maxlen=RECENT)
        self._kept: deque[Decision] = deque(maxlen=KEPT)

    def __iter__(self) -> Iterator[Decision]:
        """Oldest first."""
        return iter({it.id: it for it in (*self._kept, *self._recent)}.values())

    def record(
        self, demand: Demand, choice: DepthChoice, profile_generation: str | None
    ) -> Decision:
        self._total += 1
        self.counts[choice.why] += 1
        id_ = f"{self._policy}-{self._total}-k{choice.depth}"
        self._recent.append(Decision(id_, time.time(), profile_generation, demand, choice))
        return self._recent[-1]

    def find(self, id_: str) -> Decision | None:
        return next((it for it in self if it.id == id_), None)

    def keep(self, id_: str) -> Decision | None:
        """Hold on to a decision that a DisableEvent names, after newer ones have pushed it out."""
        decision = self.find(id_)
        if decision and decision not in self._kept:
            self._kept.append(decision)
        return decision


def _camel(fields: dict[str, Any]) -> dict[str, Any]:
    return {name[0] + name.title().replace("_", "")[1:]: value for name, value in fields.items()}
