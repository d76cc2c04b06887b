"""Proposes output that is already known, with mistakes put in on purpose.

A real proposer may happen to be always right or always wrong. This one makes the verifier reject
at every depth in turn, and accept everything too.
"""

from collections.abc import Mapping, Sequence

from specrelease_runtime.engine.proposer import Proposal
from specrelease_runtime.engine.scheduler import Entry


class ScriptedProposer:
    def __init__(self, outputs: Mapping[int, Sequence[int]], vocabulary: int) -> None:
        self._outputs = outputs
        self._vocabulary = vocabulary
        self._proposals = 0

    def propose(self, entries: Sequence[Entry]) -> list[Proposal]:
        return [Proposal(entry.end, self._drafts(entry)) for entry in entries]

    def forget(self, request_id: int) -> None:
        pass

    def _drafts(self, entry: Entry) -> tuple[int, ...]:
        start = entry.ledger.generated
        drafts = list(self._outputs[entry.ledger.request.id][start : start + entry.depth])
        if drafts:
            self._proposals += 1
            # The first proposal is whole, and each later one goes wrong a place earlier.
            wrong = -self._proposals % (len(drafts) + 1)
            if wrong < len(drafts):
                drafts[wrong] = (drafts[wrong] + 1) % self._vocabulary
        return tuple(drafts)
