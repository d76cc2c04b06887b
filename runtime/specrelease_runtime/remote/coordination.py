"""Whether to wait for each round's drafts, or have them made during the last one. Pure logic.

In a parallel round the drafter goes on while the target verifies, assuming that every draft is
accepted and guessing the token after them. A request for which that was wrong is invalidated, and
gains one token in the next round, which has fewer rows and so is shorter.

`auto` times both kinds of round, and runs a spell of the kind whose speed has the higher upper
bound. Counts fade, so the bound of the other kind rises until it is tried again: seldom, if it lost
by much. Profiles time ordinary rounds.
"""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field
from statistics import fmean, median_low

from specrelease_api.bundle import Coordination
from specrelease_pod.depth.costs import bucket_of

_SPELL_ROUNDS = 4
_KEPT = 1 - 1 / 256
# How far the speed of one round may stray from the mean.
_DOUBT = 0.3
_TIMES, _OUTCOMES = 16, 128
_LONGEST = 2.0


@dataclass(slots=True)
class _Rounds:
    """Fading sums over rounds of one kind."""

    count: float = 0.0
    offered: float = 0.0
    """Of the share of the requests that had drafts."""
    seconds: float = 0.0

    def fade(self) -> None:
        self.count *= _KEPT
        self.offered *= _KEPT
        self.seconds *= _KEPT

    def speed(self, accepted: float) -> float:
        """Both kinds are given the same `accepted`, or whichever met the easier text would win."""
        return (self.count + self.offered * (accepted - 1)) / self.seconds

    def upper(self, accepted: float) -> float:
        if self.count < 1:
            return math.inf
        return self.speed(accepted) * (1 + _DOUBT / math.sqrt(self.count))


@dataclass(slots=True)
class _Race:
    """Between rounds of one size of batch and one depth."""

    ordinary: _Rounds = field(default_factory=_Rounds)
    parallel: _Rounds = field(default_factory=_Rounds)
    times: deque[float] = field(default_factory=lambda: deque(maxlen=_TIMES))
    accepted: deque[int] = field(default_factory=lambda: deque(maxlen=_OUTCOMES))
    """The tokens that a request with drafts gained in a round."""

    def critical(self, accepted: float) -> float | None:
        """The invalidation at which parallel rounds, in the time that they take, would draw."""
        if not (self.ordinary.count and self.parallel.count):
            return None
        if accepted <= 1:
            return 0.0
        needed = self.ordinary.speed(accepted) * self.parallel.seconds / self.parallel.count
        return min(max((accepted - needed) / (accepted - 1), 0.0), 1.0)


class Coordinator:
    def __init__(self, setting: Coordination) -> None:
        self.is_parallel = setting is not Coordination.ORDINARY
        self.invalidated: deque[bool] = deque(maxlen=_OUTCOMES)
        self.critical: float | None = None
        self._switches = setting is Coordination.AUTO
        self._races: defaultdict[tuple[int, int], _Race] = defaultdict(_Race)
        self._race: _Race | None = None
        """That which the round under way counts toward."""
        self._spell = 0

    @property
    def invalidation(self) -> float | None:
        return fmean(self.invalidated) if self.invalidated else None

    def choose(self, batch: int, depth: int) -> None:
        """Once in each round that has drafts to make."""
        if not self._switches:
            return
        self._race = race = self._races[bucket_of(batch), depth]
        self._spell += 1
        if self._spell <= _SPELL_ROUNDS or len(race.times) < _TIMES:
            return
        accepted = fmean(race.accepted or [1])
        self._spell, self.critical = 0, race.critical(accepted)
        is_parallel = race.parallel.upper(accepted) > race.ordinary.upper(accepted)
        if is_parallel != self.is_parallel:
            # The round that changes over is of both kinds, and counts for neither.
            self.is_parallel, self._race = is_parallel, None

    def observe(self, batch: int, accepted: list[int], seconds: float) -> None:
        """The round last chosen for, with what each of the requests that had drafts gained."""
        race, self._race = self._race, None
        if race is None or not batch:
            return
        race.accepted += accepted
        race.times.append(seconds)
        race.ordinary.fade()
        race.parallel.fade()
        rounds = race.parallel if self.is_parallel else race.ordinary
        rounds.count += 1
        rounds.offered += len(accepted) / batch
        # A round that also read a prompt, or that the machine stalled, must not condemn its kind.
        rounds.seconds += min(seconds, _LONGEST * median_low(race.times))
