"""What the engine asks of a proposer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from specrelease_runtime.engine.scheduler import Entry


@dataclass(frozen=True, slots=True)
class Proposal:
    read: int
    """How many of the request's tokens, and then of these drafts, the proposer's cache holds."""
    drafts: tuple[int, ...] = field(default=(), repr=False)
    distributions: tuple[Tensor, ...] = field(default=(), repr=False)
    """For rejection sampling, what each draft was drawn from. Without them, each was certain."""


class Proposer(Protocol):
    def propose(self, entries: Sequence[Entry]) -> list[Proposal]:
        """For each entry, read on from its ledger's `draft_length` towards its `end`, and once
        there propose up to `depth` drafts. Ledgers are only read: publishing moves them."""

    def forget(self, request_id: int) -> None:
        """The request has ended."""
