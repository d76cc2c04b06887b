"""Proposes what followed the last time that the request's latest tokens occurred in it."""

from collections.abc import Sequence

from specrelease_runtime.engine.scheduler import Entry
from specrelease_runtime.proposers.interface import Proposal

_SIZES = (6, 3, 2)


class Index:
    """Each token is read once, so a round's cost does not grow with the context."""

    def __init__(self) -> None:
        # Keyed by hash, to stay small: a collision costs no more than a rejected draft.
        self._follower: dict[int, int] = {}
        self._read = 0

    def continuation(self, tokens: Sequence[int], depth: int) -> tuple[int, ...]:
        """`tokens` must extend those of the call before."""
        for position in range(self._read, len(tokens)):
            for key in _keys(tokens, position):
                self._follower[key] = position
        self._read = len(tokens)
        for key in _keys(tokens, len(tokens)):
            if (start := self._follower.get(key)) is not None:
                # A match near the end is a repetition, which goes on past the known tokens.
                period = len(tokens) - start
                return tuple(tokens[start + offset % period] for offset in range(depth))
        return ()


class NgramProposer:
    def __init__(self) -> None:
        self._indexes: dict[int, Index] = {}

    def propose(self, entries: Sequence[Entry]) -> list[Proposal]:
        return [Proposal(entry.end, self._drafts(entry)) for entry in entries]

    def forget(self, request_id: int) -> None:
        self._indexes.pop(request_id, None)

    def _drafts(self, entry: Entry) -> tuple[int, ...]:
        index = self._indexes.setdefault(entry.ledger.request.id, Index())
        return index.continuation(entry.ledger.tokens, entry.depth)


def _keys(tokens: Sequence[int], end: int) -> list[int]:
    """Of the n-grams that end before `end`, longest first."""
    return [hash(tuple(tokens[end - size : end])) for size in _SIZES if size <= end]
