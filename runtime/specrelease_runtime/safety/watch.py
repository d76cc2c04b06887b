"""The triggers that no failed check raises: they come from watching traffic and gauges."""

import time
from collections.abc import Callable

from specrelease_api.ladder import Cause
from specrelease_api.reasons import Reason
from specrelease_api.triggers import Triggers
from specrelease_runtime.engine.request import Request
from specrelease_runtime.engine.round import Round
from specrelease_runtime.safety.objectives import Objectives
from specrelease_runtime.safety.readiness import Readiness


class Watch:
    def __init__(self, fire: Callable[[Cause], None]) -> None:
        self.readiness = Readiness()
        self._fire = fire
        self._triggers = Triggers()
        self._objectives = Objectives(self._triggers.performance)

    def arm(self, triggers: Triggers) -> None:
        before, self._triggers = self._triggers, triggers
        if triggers.performance != before.performance:
            self.start_afresh()

    def start_afresh(self) -> None:
        """What led to one disable is no evidence for the next."""
        self._objectives = Objectives(self._triggers.performance)

    def arrive(self, request: Request, arrived: float, *, enabled: bool) -> None:
        self._objectives.arrive(request.id, arrived)
        if enabled and not request.may_speculate:
            message = "a request used a sampler feature that the bundle does not certify"
            self.note(Reason.SAMPLER_NOT_CERTIFIED, message)

    def leave(self, request_id: int) -> None:
        self._raise(self._objectives.leave(request_id))

    def record(self, round_: Round, now: float) -> None:
        for output in round_.outputs:
            self._raise(self._objectives.record(output, now))

    def note(self, reason: Reason, message: str, count: int = 1) -> None:
        window = self._triggers.readiness.window_seconds
        self._raise(
            self.readiness.note(reason, message, count, now=time.monotonic(), window=window)
        )

    def _raise(self, cause: Cause | None) -> None:
        if cause:
            self._fire(cause)
