"""What the engine asks of a proposer."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from torch import Tensor

from specrelease_runtime.engine.ledger import DECODING
from specrelease_runtime.engine.scheduler import Entry, RoundPlan, can_speculate
from specrelease_runtime.engine.settings import Prefill
from specrelease_runtime.kernels.unread import Unread
from specrelease_runtime.model.stepwise import Tap


@dataclass(frozen=True, slots=True)
class Proposal:
    read: int
    """How many of the request's tokens, and then of these drafts, the proposer's cache holds."""
    drafts: tuple[int, ...] = field(default=(), repr=False)
    distributions: tuple[Tensor, ...] = field(default=(), repr=False)
    """For rejection sampling, what each draft was drawn from. Without them, each was certain."""
    unread: Unread | None = None
    """If the drafts are stand-ins, where they are. A round's proposals share one."""
    strength: int = 0
    """A small number that sorts proposals by how likely they are. Each has its own acceptance."""
    tap: Tap | None = None
    """If the proposer wants the target's states in this round. A round's proposals share one."""

    def on_host(self) -> "Proposal":
        """With the drafts' values, which cost no read of the device once they are judged."""
        if not self.unread:
            return self
        return replace(self, drafts=self.unread.read(self.drafts), unread=None)


def unread_of(proposals: Sequence[Proposal]) -> Unread | None:
    return next((proposal.unread for proposal in proposals if proposal.unread), None)


def tap_of(proposals: Sequence[Proposal]) -> Tap | None:
    return next((proposal.tap for proposal in proposals if proposal.tap), None)


def entries_to_read(plan: RoundPlan, prefill: Prefill) -> list[Entry]:
    if prefill in (Prefill.ALWAYS, Prefill.ELIGIBLE):
        return [it for it in plan if it.depth or it.ledger.may_speculate]
    drafting = [it for it in plan if it.depth]
    if prefill is Prefill.LAZY or (not drafting and any(can_speculate(it.ledger) for it in plan)):
        return drafting
    prompts = (it for it in plan if it.ledger.may_speculate and it.ledger.state not in DECODING)
    return [*drafting, *prompts]


class Proposer(Protocol):
    def propose(self, entries: Sequence[Entry]) -> list[Proposal]:
        """For each entry, read on from its ledger's `draft_length` towards its `end`, and once
        there propose up to `depth` drafts. Ledgers are only read: publishing moves them."""

    def forget(self, request_id: int) -> None:
        """The request has ended."""
