"""The triggers that no failed check raises: they come from watching traffic and gauges."""

import math
import time
from collections.abc import Callable, Mapping

from specrelease_api.ladder import Cause
from specrelease_api.reasons import Reason
from specrelease_api.triggers import Triggers
from specrelease_pod.governor.readiness import Readiness
from specrelease_runtime.engine.request import Request
from specrelease_runtime.engine.round import Round
from specrelease_runtime.engine.step import Engine
from specrelease_runtime.safety.gauges import Gauges
from specrelease_runtime.safety.objectives import Objectives


class Watch:
    def __init__(self, engine: Engine, fire: Callable[[Cause], None]) -> None:
        self.readiness = Readiness()
        self.signals = engine.signals()
        """As of the last look."""
        self._engine = engine
        self._fire = fire
        self._triggers = Triggers()
        self._obstacles: Mapping[Reason, str | None] = {}
        self._unread: set[int] = set()
        self.start_afresh()

    @property
    def uneasy(self) -> set[Reason]:
        return self._gauges.uneasy(self.signals)

    def arm(self, triggers: Triggers) -> None:
        if triggers != self._triggers:
            self._triggers = triggers
            self._engine.slo_seconds = triggers.performance.max_tpot_seconds or math.inf
            self.start_afresh()

    def start_afresh(self) -> None:
        """What a pod saw at another rung, or what led to one disable, is no evidence."""
        self._objectives = Objectives(self._triggers.performance)
        self._gauges = Gauges(self._triggers)

    def arrive(self, request: Request, arrived: float, *, enabled: bool) -> None:
        self._objectives.arrive(request.id, arrived)
        if enabled and not request.may_speculate:
            message = "a request used a sampler feature that the bundle does not certify"
            self._note(Reason.SAMPLER_NOT_CERTIFIED, message)

    def leave(self, request_id: int) -> None:
        self._raise(self._objectives.leave(request_id))

    def record(self, round_: Round, now: float) -> None:
        self._gauges.record(round_)
        for output in round_.outputs:
            self._raise(self._objectives.record(output, now))
        if round_.unready:
            message = "the proposer had not yet read all of a request's tokens"
            self._note(Reason.DRAFT_CACHE_BEHIND, message, round_.unready)
        if round_.unsupported:
            self._note(Reason.SHAPE_NOT_PROFILED, "no profile covers a round's batch and context")

    def look(
        self, obstacles: Mapping[Reason, str | None], *, enabled: bool, on_trial: bool
    ) -> None:
        """At what changes too slowly to be read in every round."""
        self.signals = self._engine.signals()
        before, self._obstacles = self._obstacles, obstacles
        for reason, why in obstacles.items():
            if why and not before.get(reason):
                self._note(reason, why)
        ledgers = self._engine.scheduler
        unread = {it.request.id for it in ledgers if it.request.may_speculate > it.may_speculate}
        newly_unread, self._unread = len(unread - self._unread), unread
        if enabled and newly_unread:
            message = "a request started at K=0, so the proposer never read its prompt"
            self._note(Reason.DRAFT_CACHE_BEHIND, message, newly_unread)
        if enabled:
            self._raise(self._gauges.read(self.signals, on_trial=on_trial))

    def _note(self, reason: Reason, message: str, count: int = 1) -> None:
        now, window = time.monotonic(), self._triggers.readiness.window_seconds
        self._raise(self.readiness.note(reason, message, count, now=now, window=window))

    def _raise(self, cause: Cause | None) -> None:
        if cause:
            self._fire(cause)
