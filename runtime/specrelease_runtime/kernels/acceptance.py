"""What goes into and comes out of the accept-and-synchronise kernel."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from specrelease_runtime.kernels.unread import Unread


@dataclass(frozen=True, slots=True)
class Branch:
    """One sequence's drafts in a round. It owns the next `len(drafts) + 1` target samples."""

    drafts: Sequence[int]
    """Empty at K=0."""
    kv_length: int
    """Valid target KV rows if no draft is accepted, which is the position of the first draft."""
    budget: int
    """How many more tokens the request may emit; at least 1."""
    stop_tokens: Collection[int] = ()
    """Tokens that are emitted and then end the sequence."""
    unread: "Unread | None" = None
    """If the drafts are stand-ins, where they are. Accepting teaches it their values."""

    def __post_init__(self) -> None:
        if self.budget < 1:
            raise ValueError(f"a round needs a budget of at least 1 token, not {self.budget}")


@dataclass(frozen=True, slots=True)
class Commit:
    """What one sequence keeps of a round, after the stopping rule."""

    tokens: tuple[int, ...]
    """The tokens to emit: the accepted drafts, then the frontier token if there is one."""
    accepted: int
    """Drafts emitted, a stop token among them included."""
    frontier: bool
    """Whether the last token is the target's correction or bonus, which has no KV row yet."""
    kv_length: int
    """The new count of valid target KV rows: the branch's, plus `accepted`."""
    stopped: bool
    """Whether the last token is a stop token."""


def check_sample_count(count: int, branches: Sequence[Branch]) -> None:
    needed = sum(len(branch.drafts) + 1 for branch in branches)
    if count != needed:
        raise ValueError(f"these branches need {needed} target samples, not {count}")


def accept_on_host(samples: Sequence[int], branches: Sequence[Branch]) -> list[Commit]:
    """The rule itself, for samples that are already in host memory."""
    check_sample_count(len(samples), branches)
    commits = []
    first = 0
    for branch in branches:
        depth = len(branch.drafts)
        for last in range(depth + 1):
            token = samples[first + last]
            frontier = last == depth or token != branch.drafts[last]
            stopped = token in branch.stop_tokens
            if frontier or stopped or last + 1 == branch.budget:
                break
        tokens = tuple(samples[first : first + last + 1])
        accepted = len(tokens) - frontier
        commits.append(Commit(tokens, accepted, frontier, branch.kv_length + accepted, stopped))
        first += depth + 1
    return commits
