"""A ragged batch, in plain Python values. Nothing here imports torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from specrelease_runtime.kernels.unread import Unread


@dataclass(frozen=True, slots=True)
class Extent:
    """One sequence's part of a forward: a chunk of prefill, a decode step or a verification.

    The forward writes the KV rows of `tokens`, overwriting whatever those slots held, and reads
    the rows before them. So rejecting drafts takes no more than a smaller `start` next time.
    """

    tokens: Sequence[int]
    """The token IDs to feed; at least one."""
    start: int
    """The position of the first of them. Rows before it must already be in `pages`."""
    pages: Sequence[int]
    """The block table: position `p` lives in page `pages[p // page_size]`."""
    wanted: int = 1
    """How many trailing rows get logits; 0 for a chunk in the middle of a prefill."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "tokens", tuple(self.tokens))
        object.__setattr__(self, "pages", tuple(self.pages))
        if not self.tokens:
            raise ValueError("an extent needs at least one token")
        if self.start < 0:
            raise ValueError(f"an extent cannot start at position {self.start}")
        if not 0 <= self.wanted <= len(self.tokens):
            raise ValueError(f"{len(self.tokens)} rows cannot give {self.wanted} rows of logits")

    @property
    def end(self) -> int:
        """The sequence's KV length after the forward."""
        return self.start + len(self.tokens)


@dataclass(frozen=True, slots=True)
class Batch:
    """The extents of one forward. They may share pages to read, but no slot to write."""

    extents: Sequence[Extent]
    unread: "Unread | None" = None
    """What negative tokens stand for, where the kernels take such stand-ins."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "extents", tuple(self.extents))
        if not self.extents:
            raise ValueError("a batch needs at least one extent")

    @property
    def rows(self) -> int:
        return sum(len(extent.tokens) for extent in self.extents)
