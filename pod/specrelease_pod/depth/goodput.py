"""Scores each depth: the lower bound of its useful tokens over the upper bound of its time."""

import math
from itertools import takewhile
from typing import NamedTuple

from specrelease_pod.depth.acceptance import Acceptance
from specrelease_pod.depth.costs import Estimate
from specrelease_pod.depth.decision import Candidate, Why

UNAFFORDABLE = 1.0
"""A price that no draft's chance reaches."""


class Offer(NamedTuple):
    """One segment's drafts at one depth."""

    chance: float
    """That such a row becomes a token."""
    doubt: float
    """How far below that its lower bound lies."""
    segment: int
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
        supply = acceptance.supply()
        self._segments = len(supply)
        for number, (segment, shares) in enumerate(supply.items()):
            posterior = acceptance.posterior(segment)
            rows_at = zip(posterior.survival, posterior.lower, shares, strict=True)
            self.offers += (
                Offer(chance, chance - lower, number, depth, batch * share)
                for depth, (chance, lower, share) in enumerate(rows_at, 1)
            )
        self.offers.sort(reverse=True)

    def price(self, depth: int) -> float:
        """What a row must be worth: the tokens that its time would make at the best goodput."""
        upper, ordinary = self._estimate.upper, self._rows
        tokens, rows = float(ordinary), 0.0
        best, bought = tokens / upper(depth, 0), 0.0
        for chance, _, _, offered_at, more in self.offers:
            if offered_at > self._estimate.max_depth:
                continue
            tokens += chance * more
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
        bought: list[list[Offer]] = [[] for _ in range(max_depth + 1)]
        for offer in takewhile(lambda it: it.chance >= price, self.offers):
            bought[offer.depth].append(offer)
        estimate, ordinary = self._estimate, self._rows
        rows, tokens, doubts, candidates = 0.0, float(ordinary), [0.0] * self._segments, []
        for depth, offers in enumerate(bought):
            for chance, doubt, segment, _, more in offers:
                rows += more
                tokens += more * chance
                doubts[segment] += more * doubt
            # The depths of one segment err together, and segments apart.
            least = tokens - math.hypot(*doubts)
            if depth > room:
                candidates.append(Candidate(depth, Why.MEMORY))
            elif depth > estimate.max_depth:
                candidates.append(Candidate(depth, Why.UNSUPPORTED))
            else:
                each = rows / ordinary
                times = estimate.seconds(depth, each), estimate.upper(depth, each)
                candidates.append(Candidate(depth, None, rows, tokens, least, *times))
        return tuple(candidates)
