"""Takes a model proposer from PROPOSER_QUIESCED to UNLOADED, from which there is no way back."""

import asyncio
import math
from collections.abc import Sequence

from specrelease_api.ladder import Rung, highest
from specrelease_pod.agent.engine import StockEngine
from specrelease_pod.serving import background
from specrelease_pod.shim.messages import Weights, WorkerNote

_PROMPT_EVERY_SECONDS = 1.0


class Unloading:
    def __init__(self, engine: StockEngine) -> None:
        self._is_ordered = False
        self._engine = engine
        self._states: set[Weights] = set()
        self._prompting: asyncio.Task[object] | None = None
        self._prompted_at = -math.inf

    @property
    def is_due(self) -> bool:
        can_free = Weights.LOADED in self._states and Weights.KEPT not in self._states
        return self._is_ordered and can_free

    @property
    def has_begun(self) -> bool:
        return bool(self._states & {Weights.FREED, Weights.STUCK})

    @property
    def problem(self) -> str | None:
        is_stuck = Weights.STUCK in self._states
        return "the proposer's weights were not all freed; see its log" if is_stuck else None

    def obey(self, directed: Rung, goal: Rung) -> None:
        """A pod's goal is UNLOADED from its boot until it is raised, which is no order."""
        is_told = directed.is_below(Rung.PROPOSER_QUIESCED)
        self._is_ordered = goal is Rung.UNLOADED and (is_told or self._is_ordered)

    def bound(self, goal: Rung, rung: Rung, *, has_engine: bool) -> Rung:
        """The nearest to `goal` that the weights allow, for a pod that is at `rung`."""
        # An engine that starts under the order frees them at once, which is no step up the ladder.
        stays_down = self._is_ordered and rung is Rung.UNLOADED and not self.problem
        if self._states == {Weights.FREED}:
            return Rung.UNLOADED
        if stays_down or (self._is_ordered and not has_engine):
            return goal
        return Rung.PROPOSER_QUIESCED if self.has_begun else highest(goal, Rung.PROPOSER_QUIESCED)

    def follow(self, notes: Sequence[WorkerNote], now: float, *, is_idle: bool) -> None:
        """Workers act only in a step, and write their first notes in one."""
        self._states = {it.weights for it in notes}
        needs_step = self.is_due or (self._is_ordered and not notes)
        is_free = self._prompting is None or self._prompting.done()
        if needs_step and is_idle and is_free and now > self._prompted_at + _PROMPT_EVERY_SECONDS:
            asking = self._engine.ask("/v1/completions", {"prompt": "Hello", "max_tokens": 1})
            self._prompting = background.start("unloading", asking, lambda _: None)
            self._prompted_at = now
