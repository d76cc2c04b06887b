"""Proposes what followed the longest earlier occurrence of the request's latest tokens."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence

from specrelease_runtime.engine.proposer import Proposal
from specrelease_runtime.engine.scheduler import Entry
from specrelease_runtime.proposers.suffixes import SuffixIndex

# A long prompt is read over several rounds, so that none of them stalls the batch.
_BACKFILL_TOKENS = 2048
_USUAL_MATCH = 2
_STRONGER_MATCHES = (2, 3, 5, 10)
# A match of n tokens goes on for one more with a chance of about n / (n + this).
_DOUBT = 2


class Index:
    """One request's prompt and output."""

    def __init__(self, min_confidence: float | None = None) -> None:
        self._suffixes = SuffixIndex()
        self._min_confidence = min_confidence

    @property
    def read(self) -> int:
        return self._suffixes.size

    @property
    def strength(self) -> int:
        return bisect_right(_STRONGER_MATCHES, self._suffixes.match_length)

    def read_to(self, tokens: Sequence[int], end: int) -> None:
        """`tokens` must extend those of the call before."""
        for token in tokens[self.read : end]:
            self._suffixes.append(token)

    def continuation(self, tokens: Sequence[int], depth: int) -> tuple[int, ...]:
        self.read_to(tokens, len(tokens))
        start = self._suffixes.match_end
        # A match near the end is a repetition, which goes on past the known tokens.
        period = len(tokens) - start
        return tuple(tokens[start + offset % period] for offset in range(self._trusted(depth)))

    def _trusted(self, depth: int) -> int:
        """How many of `depth` drafts the match supports."""
        matched, confidence = self._suffixes.match_length, 1.0
        if self._min_confidence is None:
            return depth if matched >= _USUAL_MATCH else 0
        for count in range(depth):
            confidence *= (matched + count) / (matched + count + _DOUBT)
            if not confidence or confidence < self._min_confidence:
                return count
        return depth


class NgramProposer:
    def __init__(self, min_confidence: float | None = None) -> None:
        self._indexes: dict[int, Index] = defaultdict(lambda: Index(min_confidence))

    def propose(self, entries: Sequence[Entry]) -> list[Proposal]:
        proposals, budget = [], _BACKFILL_TOKENS
        for entry in entries:
            index, tokens = self._indexes[entry.ledger.request.id], entry.ledger.tokens
            # What the last round added is always read, and only a backlog draws on the budget.
            usual = index.read + entry.depth + 1
            index.read_to(tokens, min(entry.end, usual + budget))
            budget -= max(index.read - usual, 0)
            ready = entry.depth and index.read == len(tokens)
            drafts = index.continuation(tokens, entry.depth) if ready else ()
            proposals.append(Proposal(min(index.read, entry.end), drafts, strength=index.strength))
        return proposals

    def forget(self, request_id: int) -> None:
        self._indexes.pop(request_id, None)
