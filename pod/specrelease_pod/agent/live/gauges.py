"""The triggers' signals, as far as a shim's records give them. Pure logic."""

import sys
from collections import defaultdict, deque

from specrelease_pod.depth.load import LoadWatch
from specrelease_pod.depth.signals import Signals, Utility
from specrelease_pod.records import RoundRecord

_PLAIN_ROUNDS_KEPT = 64
_FEWEST_PLAIN_ROUNDS = 10
_SPECULATIVE_ROUNDS_KEPT = 512
_FEWEST_SPECULATIVE_ROUNDS = 32


class Gauges:
    def __init__(self, now: float) -> None:
        self.load = LoadWatch(now)
        self.waiting = 0
        self._plain: defaultdict[int, deque[float]] = defaultdict(
            lambda: deque(maxlen=_PLAIN_ROUNDS_KEPT)
        )
        self._speculative: deque[tuple[int, float, float]] = deque(maxlen=_SPECULATIVE_ROUNDS_KEPT)
        # The engine reserves its memory as it starts, so drafts never take more.
        self._signals = Signals(headroom_bytes=sys.maxsize)

    def record(self, round_: RoundRecord) -> None:
        rows = sum(1 + it.drafted for it in round_.requests) + round_.prompt_tokens
        self.load.record(rows, round_.batch, round_.seconds)
        if round_.prompt_tokens or round_.overhead or not round_.requests:
            return
        if round_.depth:
            each = sum(it.committed for it in round_.requests) / len(round_.requests)
            self._speculative.append((round_.batch, each, round_.seconds))
        else:
            self._plain[round_.batch].append(round_.seconds)

    def signals(self, now: float) -> Signals:
        if self.load.is_due(now):
            self.load.advance(now, self.waiting, drift=None)
            self._signals = Signals(self.load.load, sys.maxsize, utility=self._utility())
        return self._signals

    def _utility(self) -> Utility | None:
        """Against the middle, the quick and the slow among rounds at K=0 of the same batch size."""
        known = {
            batch: [sorted(times)[len(times) * tenths // 10] for tenths in (5, 1, 9)]
            for batch, times in self._plain.items()
            if len(times) >= _FEWEST_PLAIN_ROUNDS
        }
        rounds = [it for it in self._speculative if it[0] in known]
        if len(rounds) < max(_FEWEST_SPECULATIVE_ROUNDS, len(self._speculative) / 2):
            return None
        took = sum(batch * seconds for batch, _, seconds in rounds)
        plain = (sum(n * each * known[n][i] for n, each, _ in rounds) for i in range(3))
        return Utility(*(seconds / took for seconds in plain))
