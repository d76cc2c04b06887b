"""The policies that choose each round's depth."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from specrelease_runtime.depth.acceptance import Acceptance
from specrelease_runtime.depth.profile import Point, RoundTimes, bucket_of

_SWITCH_MARGIN = 1.03
_PROBE_ROUNDS = 3
_PROBE_EVERY = 48
_PROBE_UNMEASURED_EVERY = 4
# The share of the time that probing one depth may lose, so a dear depth is probed seldom.
_PROBE_COST = 0.02
_LONGEST_WAIT = 2000


@dataclass(frozen=True, slots=True)
class Observation:
    """One published round."""

    batch: int
    depth: int
    steady: bool
    """False if the round also read prompts or backfilled, so that its time says little."""
    outcomes: tuple[tuple[int, int], ...] = ()
    """For each request that speculated and went on: drafts asked for, and drafts accepted."""


class DepthPolicy(Protocol):
    @property
    def decision_id(self) -> str:
        """Names the choice in force."""

    def choose(self, batch: int) -> int: ...

    def observe(self, observation: Observation, seconds: float) -> None: ...

    def seed(self, profile: Iterable[Point]) -> None: ...


@dataclass(slots=True)
class Fixed:
    depth: int

    @property
    def decision_id(self) -> str:
        return f"fixed-k{self.depth}"

    def choose(self, batch: int) -> int:
        return self.depth

    def observe(self, observation: Observation, seconds: float) -> None:
        pass

    def seed(self, profile: Iterable[Point]) -> None:
        pass


@dataclass(slots=True)
class _Choice:
    """The state of the choice for one bucket of batch sizes."""

    depth: int = 0
    probe: int = 0
    probe_rounds: int = 0
    rounds: int = 0
    last_probe: int = 0
    timed_at: Counter[int] = field(default_factory=Counter)


class Adaptive:
    """The depth with the most expected tokens a second, among those measured and K=0.

    A depth that is not chosen is not observed either, so a few rounds now and then probe another.
    """

    def __init__(self, max_depth: int) -> None:
        self._max_depth = max_depth
        self._acceptance = Acceptance(max_depth)
        self._times = RoundTimes()
        self._choices: dict[int, _Choice] = {}
        self._decisions = 0
        self._last = 0

    @property
    def decision_id(self) -> str:
        return f"adaptive-{self._decisions}-k{self._last}"

    def choose(self, batch: int) -> int:
        choice, times = self._choice(batch), self._times.at(batch)
        choice.rounds += 1
        if 0 in times and not choice.probe_rounds:
            choice.depth = self._best(choice.depth, times)
            self._consider_probe(choice, times)
        depth = choice.probe if choice.probe_rounds else choice.depth
        if depth != self._last:
            self._decisions, self._last = self._decisions + 1, depth
        return depth

    def observe(self, observation: Observation, seconds: float) -> None:
        for asked, accepted in observation.outcomes:
            self._acceptance.observe(asked, accepted)
        choice = self._choice(observation.batch)
        if observation.steady:
            self._times.observe(Point(observation.batch, observation.depth, seconds))
            choice.timed_at[observation.depth] = choice.rounds
        # A probe that never gets a clean round must still end.
        overdue = choice.rounds - choice.last_probe > _PROBE_EVERY
        if choice.probe_rounds and observation.depth == choice.probe:
            choice.probe_rounds -= observation.steady or overdue
            if not choice.probe_rounds:
                choice.last_probe = choice.rounds

    def seed(self, profile: Iterable[Point]) -> None:
        for point in profile:
            if point.depth <= self._max_depth:
                self._times.seed(point)

    def _choice(self, batch: int) -> _Choice:
        return self._choices.setdefault(bucket_of(batch), _Choice())

    def _best(self, current: int, times: dict[int, float]) -> int:
        tokens = self._acceptance.expected_tokens()
        goodput = {depth: tokens[depth] / seconds for depth, seconds in times.items()}
        goodput[current] *= _SWITCH_MARGIN
        return max(goodput, key=goodput.__getitem__)

    def _consider_probe(self, choice: _Choice, times: dict[int, float]) -> None:
        tokens, current = self._acceptance.expected_tokens(), choice.depth

        def is_due(depth: int) -> bool:
            since_probe = choice.rounds - choice.last_probe
            if depth not in times:
                return since_probe >= _PROBE_UNMEASURED_EVERY
            lost_rounds = times[depth] / times[current] - tokens[depth] / tokens[current]
            wait = min(_PROBE_ROUNDS * lost_rounds / _PROBE_COST, _LONGEST_WAIT)
            return since_probe >= _PROBE_EVERY and choice.rounds - choice.timed_at[depth] >= wait

        others = sorted({0, current - 1, current + 1, self._max_depth} - {current})
        if due := [depth for depth in others if 0 <= depth <= self._max_depth and is_due(depth)]:
            choice.probe = min(due, key=lambda depth: (depth in times, choice.timed_at[depth]))
            choice.probe_rounds, choice.last_probe = _PROBE_ROUNDS, choice.rounds
