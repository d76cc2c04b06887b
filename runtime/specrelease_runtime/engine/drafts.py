"""Which drafts get a row, and what each round teaches about them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from specrelease_pod.depth.acceptance import DraftScore, Segment, segment_of
from specrelease_runtime.engine.ledger import DraftVerdict, Ledger
from specrelease_runtime.engine.proposer import Proposal
from specrelease_runtime.engine.scheduler import RoundPlan

_RECORD_STEP = 0.3


def segment_for(ledger: Ledger, strength: int = 0) -> Segment:
    temperature = ledger.request.sampling.temperature
    return segment_of(strength, ledger.record, temperature, len(ledger.tokens))


class RoundDrafts:
    """One round's proposals, cut to what each is worth."""

    __slots__ = ("_asked", "offered", "proposer_rows", "unready", "verified")

    def __init__(
        self, plan: RoundPlan, proposals: Sequence[Proposal], worth: Callable[[Segment], int]
    ) -> None:
        self.offered = list(proposals)
        self.verified = self.proposer_rows = self.unready = 0
        self._asked: list[tuple[int, Ledger, int, Segment, Proposal]] = []
        for place, (entry, proposal) in enumerate(zip(plan, proposals, strict=True)):
            ledger = entry.ledger
            self.proposer_rows += max(proposal.read - ledger.draft_length, 0)
            if not entry.depth:
                continue
            if proposal.read < entry.end:
                self.unready += 1
                continue
            segment, kept = segment_for(ledger, proposal.strength), len(proposal.drafts)
            self._asked.append((place, ledger, entry.depth, segment, proposal))
            # The cut never depends on a draft's value, which would bias rejection sampling.
            if kept and (depth := worth(segment)) < kept:
                kept = depth
                self.offered[place] = replace(
                    proposal,
                    read=min(proposal.read, entry.end + kept),
                    drafts=proposal.drafts[:kept],
                    distributions=proposal.distributions[:kept],
                )
            self.verified += kept

    def score(self, verdicts: Sequence[DraftVerdict], *, shadow: bool) -> list[DraftScore]:
        """After the publish. Each request's record moves with its own drafts."""
        outcomes = []
        for place, ledger, asked, segment, proposal in self._asked:
            drafts, verdict = proposal.drafts, verdicts[place]
            right, tokens = verdict.accepted, verdict.tokens
            compared = min(len(self.offered[place].drafts), len(tokens))
            # The frontier judges the first draft that was cut, where that costs no read of the
            # device and is how the verifier would have judged it.
            free = not (proposal.unread or proposal.distributions)
            if right == compared < min(len(drafts), len(tokens)) and (free or shadow):
                compared += 1
                right += proposal.on_host().drafts[right] == tokens[right]
            if compared:
                record = 1 - (1 - ledger.record) * (1 - _RECORD_STEP) ** right
                ledger.record = record * (1 - _RECORD_STEP) if right < compared else record
            outcomes.append((segment, asked, len(drafts), compared, right))
        return outcomes
