"""What every depth policy does, and the two that take their depth from the bundle."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar

from specrelease_pod.depth.acceptance import Acceptance, DraftScore, Segment
from specrelease_pod.depth.costs import Costs, Timing
from specrelease_pod.depth.decision import Decision, DecisionLog, Demand, DepthChoice, Why
from specrelease_pod.depth.profile import Point, Surface

DEEPEST = 16
# Rounds are learnt from in batches, which is what keeps the controller cheap. Choices change only
# then, so this is their dwell too. The first reviews come sooner, while little is known.
_REVIEW_SECONDS = 1.0
_REVIEW_ROUNDS = range(8, 128)
_SCHEDULE_DWELL_ROUNDS = 32


class DepthPolicy(ABC):
    """Chooses each round's depth, and learns from the rounds whatever it chose."""

    name: ClassVar[str]
    needs_profile: ClassVar[bool] = False

    def __init__(self, max_depth: int) -> None:
        self.acceptance = Acceptance(max_depth)
        self.costs: Costs | None = None
        self.log = DecisionLog(self.name)
        self.decision: Decision | None = None
        self._generation: str | None = None
        self._clock = 0.0
        """The seconds of all rounds so far. Nothing is forgotten while the pod is idle."""
        self._reviewed_at = 0.0
        self._rounds = 0
        self._timings: list[Timing] = []
        self._outcomes: list[DraftScore] = []

    @property
    def decision_id(self) -> str:
        return self.decision.id if self.decision else f"{self.name}-0-k0"

    @abstractmethod
    def choose(self, demand: Demand) -> DepthChoice: ...

    def worth(self, segment: Segment) -> int:
        """How many of a proposal's drafts are worth their rows, under the last choice."""
        return DEEPEST

    def seed(self, profile: Iterable[Point] | None, generation: str | None = None) -> None:
        """Take a profile, or lose it. Rounds timed under another never correct this one."""
        self.costs = None if profile is None else Costs(Surface(profile))
        self._generation = generation
        self._timings.clear()
        self._review()

    def observe(self, timing: Timing, outcomes: Iterable[DraftScore]) -> None:
        self._clock += timing.seconds
        self._timings.append(timing)
        self._outcomes += outcomes
        waited = len(self._timings)
        if waited >= _REVIEW_ROUNDS.start and (
            self._clock >= self._reviewed_at + _REVIEW_SECONDS
            or waited >= min(_REVIEW_ROUNDS.stop, self._rounds)
        ):
            self._review()

    def _review(self) -> None:
        self.acceptance.observe(self._outcomes, self._clock)
        if self.costs:
            self.costs.observe(self._timings)
        self._rounds += len(self._timings)
        self._timings, self._outcomes, self._reviewed_at = [], [], self._clock

    def _record(self, demand: Demand, choice: DepthChoice) -> Decision:
        return self.log.record(demand, choice, self._generation)

    def _configure(self, demand: Demand, depth: int, why: Why = Why.CONFIGURED) -> DepthChoice:
        if depth and not demand.room:
            depth, why = 0, Why.MEMORY
        if not self.decision or self.decision.choice[:2] != (depth, why):
            self.decision = self._record(demand, DepthChoice(depth, why))
        return self.decision.choice


class Fixed(DepthPolicy):
    name = "fixed"

    def __init__(self, depth: int) -> None:
        super().__init__(DEEPEST)
        self.depth = depth

    def choose(self, demand: Demand) -> DepthChoice:
        return self._configure(demand, self.depth)


class BatchSchedule(DepthPolicy):
    """The depth falls at once and rises only after a dwell, so a hovering batch cannot flap it."""

    name = "schedule"

    def __init__(self, steps: Sequence[tuple[int, int]]) -> None:
        """Each step is the largest batch that it covers, and its depth. Past the last, K=0."""
        super().__init__(DEEPEST)
        self._steps = sorted(steps)
        self._depth = DEEPEST
        self._held_rounds = 0

    def choose(self, demand: Demand) -> DepthChoice:
        depth = next((depth for most, depth in self._steps if demand.batch <= most), 0)
        if depth > self._depth and self._held_rounds < _SCHEDULE_DWELL_ROUNDS:
            self._held_rounds += 1
        else:
            self._depth, self._held_rounds = depth, 0
        return self._configure(demand, self._depth)
