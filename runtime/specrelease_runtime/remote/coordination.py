"""Whether to wait for each round's drafts, or have them made during the last one. Pure logic.

In a parallel round the drafter goes on while the target verifies, assuming that every draft is
accepted and guessing the token after them. A request for which that was wrong is invalidated, and
gains one token in the next round. `auto` stays parallel while the share of those is at most
`critical_invalidation`, and otherwise rests for a number of rounds that doubles. Profiles time
ordinary rounds.
"""

from collections import deque
from statistics import fmean, median

from specrelease_api.bundle import Coordination

_TIMES, _OUTCOMES = 32, 128
_LEAST_OUTCOMES = 32
_SHORTEST_REST, _LONGEST_REST = 64, 2048


def critical_invalidation(accepted: float, verify: float, draft: float, ahead: float) -> float:
    """r*, the share of invalidated requests at which both coordinations are equally fast.

    Ordinary rounds give `accepted` tokens in `verify + draft` seconds. Parallel ones give
    r + (1 - r) * `accepted` in the longer of `verify` and `ahead`. While `ahead` is hidden, this is
    SPECTRE's threshold, with the measured round trip for its (gamma - 1) draft steps.
    """
    if accepted <= 1:
        return 0.0
    saved = 1 - max(verify, ahead) / (verify + draft)
    return min(max(saved * accepted / (accepted - 1), 0.0), 1.0)


class Coordinator:
    """Only parallel rounds show the invalidation, so they are tried, ever more rarely."""

    def __init__(self, setting: Coordination) -> None:
        self.is_parallel = setting is Coordination.PARALLEL
        self.verify_seconds: deque[float] = deque(maxlen=_TIMES)
        self.step_seconds: deque[float] = deque(maxlen=_TIMES)
        """A round trip, over the drafts that it asked for."""
        self.accepted: deque[int] = deque(maxlen=_OUTCOMES)
        """The tokens that a request with drafts gained in a round."""
        self.invalidated: deque[bool] = deque(maxlen=_OUTCOMES)
        self.critical: float | None = None
        self._switches = setting is Coordination.AUTO
        self._rest, self._rounds_left = _SHORTEST_REST, _TIMES

    @property
    def invalidation(self) -> float | None:
        return fmean(self.invalidated) if self.invalidated else None

    def choose(self, depth: int) -> None:
        """Once in each round that has drafts to make."""
        if not (self.verify_seconds and self.step_seconds and self.accepted):
            return
        verify, step = median(self.verify_seconds), median(self.step_seconds)
        # A lookahead guesses the frontier too.
        times = verify, step * depth, step * (depth + 1)
        self.critical = critical_invalidation(fmean(self.accepted), *times)
        if not self._switches:
            return
        if not self.is_parallel:
            self._rounds_left -= 1
            if self._rounds_left <= 0 and self.critical > 0:
                self.is_parallel = True
                self.invalidated.clear()
        elif len(self.invalidated) >= _LEAST_OUTCOMES:
            if fmean(self.invalidated) > self.critical:
                self.is_parallel, self._rounds_left = False, self._rest
                self._rest = min(2 * self._rest, _LONGEST_REST)
            elif len(self.invalidated) == _OUTCOMES:
                self._rest = _SHORTEST_REST
