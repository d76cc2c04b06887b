"""A round as the meters read it."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Progress:
    """One round of live traffic."""

    start: float
    """When the round before it ended, or when this one began if the engine was idle."""
    end: float
    decoded: Mapping[int, int]
    """Tokens for each request that was past its first, with 0 for those that were left waiting."""
    first_token_seconds: tuple[float, ...] = ()
    waiting: int = 0
    """Requests that still have no token."""
    speculated: bool = False
    """Whether it was allowed to."""
    has_drafts: bool = False
    overhead: float = 0.0

    @property
    def tokens(self) -> int:
        return sum(self.decoded.values()) + len(self.first_token_seconds)
