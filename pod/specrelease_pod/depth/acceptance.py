"""How likely a draft is to be accepted at each depth, given that those before it were.

Each segment of the traffic has a Beta posterior for each depth. Its prior is the posterior of the
broader segment that holds it, so a sparse segment falls back on its parent.

Only proposals that reached a depth count there, so the posteriors give the whole distribution of
the accepted length. At the top, a depth with little evidence leans on the one before it. The first
draft that gets no row is still compared with the target's token, which is free, so cutting drafts
does not hide that they have improved. Shadow proposals count too.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import add

Segment = tuple[int, ...]
"""The proposal's strength, the request's record, its sampler and its context; or a prefix."""
DraftScore = tuple[Segment, int, int, int, int]
"""One request's drafts in one round: asked for, offered, compared with the target, and right."""

EVERYTHING: Segment = ()
_LEVEL = 2
_SAMPLERS, _CONTEXTS = ("greedy", "cool", "hot"), ("short", "medium", "long")
_PRIOR_WEIGHT = 4.0
_FIRST_GUESS = 0.6
# Evidence fades as newer evidence comes, and with time, so an unvisited segment grows uncertain.
_HALF_LIFE_PROPOSALS = 200
_HALF_LIFE_SECONDS = 60.0
_MIX_HALF_LIFE_SECONDS = 1.5
_RARE = 0.01
_DEVIATIONS = 0.675  # The lower quartile.


def segment_of(strength: int, record: float, temperature: float, context: int) -> Segment:
    """`record` is the share of the request's own recent drafts that were right."""
    return (
        strength,
        (record > 0.4) + (record > 0.8),
        (temperature > 0) + (temperature > 0.7),
        (context > 512) + (context > 4096),
    )


@dataclass(frozen=True, slots=True)
class Posterior:
    """Each list has one item for each depth from 1."""

    rates: list[float]
    """The mean chance that a draft is accepted, once it is reached."""
    survival: list[float]
    """The chance that it and all before it are accepted, so that its row becomes a token."""
    lower: list[float]
    """A lower confidence bound on the survival."""

    def lengths(self, depth: int) -> list[float]:
        """The chance that exactly 0, 1, ... `depth` drafts are accepted."""
        tail = [1.0, *self.survival[:depth], 0.0]
        return [tail[length] - tail[length + 1] for length in range(depth + 1)]

    def tokens(self, depth: int) -> tuple[float, float]:
        """The mean and variance of what one request commits in a round."""
        mean = 1 + sum(self.survival[:depth])
        square = sum(count**2 * chance for count, chance in enumerate(self.lengths(depth), 1))
        return mean, square - mean**2


class _Counts:
    """Decaying successes and trials at each depth."""

    __slots__ = ("at", "successes", "trials")

    def __init__(self, depths: int, at: float) -> None:
        self.successes, self.trials, self.at = [0.0] * depths, [0.0] * depths, at

    def count(self, successes: int, trials: int, times: int) -> None:
        """A depth counts only if it was reached, since otherwise nothing is known of it."""
        for depth in range(min(trials, successes + 1)):
            self.trials[depth] += times
            if depth < successes:
                self.successes[depth] += times

    def absorb(self, new: "_Counts") -> None:
        age = new.trials[0] / _HALF_LIFE_PROPOSALS + (new.at - self.at) / _HALF_LIFE_SECONDS
        kept, self.at = 0.5**age, new.at
        self.successes = list(map(add, [it * kept for it in self.successes], new.successes))
        self.trials = list(map(add, [it * kept for it in self.trials], new.trials))


class Acceptance:
    def __init__(self, max_depth: int) -> None:
        self.reached = [0] * max_depth
        self.accepted = [0] * max_depth
        self._depths = max_depth
        self._now = 0.0
        self._accepts: dict[Segment, _Counts] = {}
        self._offers: dict[Segment, _Counts] = {}
        self._mix: dict[Segment, float] = {}
        self._posteriors: dict[Segment, Posterior] = {}

    def observe(self, outcomes: Iterable[DraftScore], now: float) -> None:
        accepts: dict[Segment, _Counts] = {}
        offers: dict[Segment, _Counts] = {}
        for (segment, asked, offered, compared, right), times in Counter(outcomes).items():
            if segment not in offers:
                offers[segment] = _Counts(self._depths, now)
                accepts[segment] = _Counts(self._depths, now)
            offers[segment].count(offered, asked, times)
            accepts[segment].count(right, compared, times)
        if not offers:
            return
        kept = 0.5 ** ((now - self._now) / _MIX_HALF_LIFE_SECONDS)
        self._mix = {segment: weight * kept for segment, weight in self._mix.items()}
        self._now = now
        self._posteriors.clear()
        for segment, new in offers.items():
            self._mix[segment] = self._mix.get(segment, 0.0) + new.trials[0]
            self._absorb(self._offers, segment, new)
        for segment, new in accepts.items():
            if new.trials[0]:
                self.reached = list(map(add, self.reached, map(int, new.trials)))
                self.accepted = list(map(add, self.accepted, map(int, new.successes)))
                for length in range(0, len(segment) + 1, _LEVEL):
                    self._absorb(self._accepts, segment[:length], new)

    def posterior(self, segment: Segment = EVERYTHING) -> Posterior:
        if (known := self._posteriors.get(segment)) is None:
            parent = self.posterior(segment[:-_LEVEL]).rates if segment else None
            known = self._posteriors[segment] = self._update(segment, parent)
        return known

    def by_traffic(self) -> dict[tuple[str, str], float]:
        """The recent share of first drafts that were right, by sampler and by context."""
        sums: dict[tuple[str, str], tuple[float, float]] = {}
        for segment, counts in self._accepts.items():
            if segment[_LEVEL:]:
                kind = _SAMPLERS[segment[-2]], _CONTEXTS[segment[-1]]
                kept = 0.5 ** ((self._now - counts.at) / _HALF_LIFE_SECONDS)
                right, tried = sums.get(kind, (0, 0))
                sums[kind] = right + kept * counts.successes[0], tried + kept * counts.trials[0]
        return {kind: right / tried for kind, (right, tried) in sums.items() if tried >= 1}

    def supply(self) -> dict[Segment, list[float]]:
        """By segment, the drafts at each depth that asking one request is expected to bring."""
        total = sum(self._mix.values())
        if not total:
            return {EVERYTHING: [1.0] * self._depths}
        supply = {}
        for segment, weight in self._mix.items():
            offers = self._offers[segment]
            if weight < _RARE * total or not offers.successes[0]:
                continue
            share, shares = weight / total, []
            for offered, asked in zip(offers.successes, offers.trials, strict=True):
                share *= offered / asked if asked else 1.0
                shares.append(share)
            supply[segment] = shares
        return supply

    def _absorb(self, table: dict[Segment, _Counts], segment: Segment, new: _Counts) -> None:
        if segment not in table:
            table[segment] = _Counts(self._depths, new.at)
        table[segment].absorb(new)

    def _update(self, segment: Segment, parent: Sequence[float] | None) -> Posterior:
        counts = self._accepts.get(segment) or _Counts(self._depths, self._now)
        kept = 0.5 ** ((self._now - counts.at) / _HALF_LIFE_SECONDS)
        rates, survival, lower = [], [], []
        rate, mean, square = _FIRST_GUESS, 1.0, 1.0
        for depth in range(self._depths):
            # With no parent, a depth that was seldom reached leans on the one before it.
            alpha = _PRIOR_WEIGHT * (parent[depth] if parent else rate)
            alpha += kept * counts.successes[depth]
            weight = _PRIOR_WEIGHT + kept * counts.trials[depth]
            rate = alpha / weight
            mean *= rate
            square *= rate * (alpha + 1) / (weight + 1)
            rates.append(rate)
            survival.append(mean)
            lower.append(max(mean - _DEVIATIONS * math.sqrt(abs(square - mean * mean)), 0.0))
        return Posterior(rates, survival, lower)
