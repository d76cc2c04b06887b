"""Scores each depth: the lower bound of its useful tokens over the upper bound of its time."""

from typing import NamedTuple

from specrelease_runtime.depth.acceptance import Acceptance
from specrelease_runtime.depth.costs import Estimate
from specrelease_runtime.depth.decision import Candidate, Why

UNAFFORDABLE = 1.0
"""A price that no draft's chance reaches."""


class Offer(NamedTuple):
    """One segment's drafts at one depth."""

    lower: float
    """The lower bound of the chance that such a row becomes a token."""
    chance: float
    depth: int
    rows: float
    """How many of them a round is expected to bring."""


class Market:
    """The draft rows on offer in a round, and what they would cost."""

    def __init__(self, acceptance: Acceptance, estimate: Estimate, batch: int, rows: int) -> None:
        """`rows` is the round's ordinary work, of which `batch` rows can have drafts."""
        self._estimate = estimate
        self._rows = rows
        self.offers: list[Offer] = []
        for segment, shares in acceptance.supply().items():
            posterior = acceptance.posterior(segment)
            self.offers += (
                Offer(posterior.lower[at], posterior.survival[at], at + 1, batch * share)
                for at, share in enumerate(shares[: estimate.max_depth])
            )
        self.offers.sort(reverse=True)

    def price(self, depth: int) -> float:
        """What a row must be worth: the tokens that its time would make at the best goodput."""
        upper, ordinary = self._estimate.upper, self._rows
        tokens, rows = float(ordinary), 0.0
        best, bought = tokens / upper(depth, 0), 0.0
        for lower, _, _, more in self.offers:
            tokens += lower * more
            rows += more
            if (goodput := tokens / upper(depth, rows / ordinary)) > best:
                best, bought = goodput, rows
            elif goodput < 0.97 * best:
                break
        # Rows come in lumps, so the cost of one is taken over those on either side of it.
        lump = max(bought / 2, 2.0)
        fewer = max(bought - lump, 0.0)
        more = min(bought + lump, ordinary * self._estimate.max_depth)
        seconds = upper(depth, more / ordinary) - upper(depth, fewer / ordinary)
        return min(max(best * seconds / (more - fewer), 0.0), UNAFFORDABLE)

    def candidates(self, price: float, max_depth: int, room: int) -> tuple[Candidate, ...]:
        """Every depth from 0, with the rows that meet the price. K=0 is never refused."""
        added = [[0.0, 0.0, 0.0] for _ in range(max_depth + 1)]
        for lower, chance, depth, more in self.offers:
            if lower < price:
                break
            sums = added[depth]
            sums[0] += more
            sums[1] += more * chance
            sums[2] += more * lower
        estimate, ordinary = self._estimate, self._rows
        rows, tokens, least = 0.0, float(ordinary), float(ordinary)
        candidates = []
        for depth, sums in enumerate(added):
            rows, tokens, least = rows + sums[0], tokens + sums[1], least + sums[2]
            if depth > room:
                candidates.append(Candidate(depth, Why.MEMORY))
            elif depth > estimate.max_depth:
                candidates.append(Candidate(depth, Why.UNSUPPORTED))
            else:
                each = rows / ordinary
                times = estimate.seconds(depth, each), estimate.upper(depth, each)
                candidates.append(Candidate(depth, None, rows, tokens, least, *times))
        return tuple(candidates)
