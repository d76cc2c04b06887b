"""What a pod has measured under its grant's trial, on any engine."""

from collections import Counter

from specrelease_api.blocks import Day, Pair
from specrelease_api.control import Grant, Meter
from specrelease_pod.governor.pace import Paces


class TrialMeter:
    def __init__(self) -> None:
        self.grant = Grant()
        self.counts: Counter[str] = Counter()
        """By the meter's fields."""
        self.day: Day | None = None
        self._paces: Paces | None = None
        self._pairs: list[Pair] = []

    @property
    def meter(self) -> Meter:
        paces = tuple(self._paces.by_level.values()) if self._paces else None
        day = self.day if self.grant.trial else None
        return Meter(trial=self.grant.trial, paces=paces, day=day, **self.counts)

    @property
    def paces(self) -> Paces | None:
        """While the grant asks for them."""
        return self._paces if self.grant.timed else None

    def regrant(self, grant: Grant) -> None:
        if grant.trial != self.grant.trial:
            self.counts.clear()
            self._pairs, self._paces = [], None
        if grant.timed and not self._paces:
            self._paces = Paces()
        self.grant = grant

    def add_pair(self, pair: Pair) -> None:
        self._pairs.append(pair)

    def pop_pairs(self) -> list[Pair]:
        pairs, self._pairs = self._pairs, []
        return pairs
