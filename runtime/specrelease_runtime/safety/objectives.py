"""Whether the requests that used drafts are still shown to meet their objectives. Pure logic."""

import itertools
import math
from collections import deque
from dataclasses import dataclass

from specrelease_api.ladder import Cause
from specrelease_api.reasons import Reason
from specrelease_api.triggers import Performance
from specrelease_runtime.engine.request import Finish, Output

_ALPHA = 0.05
_EXPECTED_MISSES = 10
# Over fewer tokens, one prompt that shared a round is most of a request's time per token.
_LEAST_TOKENS = 8


class Objective:
    """An upper confidence bound on a quantile of the latest samples, whatever their distribution.

    The bound is their `rank`-th largest, so it is past the limit once that many are.
    """

    def __init__(self, limit: float, quantile: float) -> None:
        self.limit = limit
        self.samples = round(_EXPECTED_MISSES / (1 - quantile))
        chances = itertools.accumulate(
            math.comb(self.samples, n) * (1 - quantile) ** n * quantile ** (self.samples - n)
            for n in range(_EXPECTED_MISSES)
        )
        self.rank = sum(chance <= _ALPHA for chance in chances)
        self._count = 0
        self._misses: deque[tuple[int, float]] = deque(maxlen=self.rank)

    def add(self, value: float) -> float | None:
        """The bound, if it is now past the limit."""
        self._count += 1
        if value <= self.limit:
            return None
        self._misses.append((self._count, value))
        if len(self._misses) < self.rank or self._count - self._misses[0][0] >= self.samples:
            return None
        return min(value for _, value in self._misses)


@dataclass(slots=True)
class _Open:
    arrived: float
    first_token: float | None = None
    last_token: float = 0.0
    later_tokens: int = 0
    used_drafts: bool = False


class Objectives:
    def __init__(self, settings: Performance) -> None:
        limits = {
            Reason.TPOT_ABOVE_OBJECTIVE: settings.max_tpot_seconds,
            Reason.DURATION_ABOVE_OBJECTIVE: settings.max_request_seconds,
        }
        self._quantile = settings.quantile
        self._objectives = {
            reason: Objective(limit, settings.quantile) for reason, limit in limits.items() if limit
        }
        self._open: dict[int, _Open] = {}

    def arrive(self, request_id: int, arrived: float) -> None:
        if self._objectives:
            self._open[request_id] = _Open(arrived)

    def record(self, output: Output, now: float) -> Cause | None:
        request = self._open.get(output.request_id)
        if request is None:
            return None
        if request.first_token is None:
            request.first_token = now
        else:
            request.later_tokens += len(output.tokens)
        request.last_token = now
        request.used_drafts |= output.accepted + output.rejected > 0
        if output.finish is Finish.ERROR:
            del self._open[output.request_id]
        return self.leave(output.request_id) if output.finish else None

    def leave(self, request_id: int) -> Cause | None:
        """A stop string or a client may end a request too."""
        request = self._open.pop(request_id, None)
        if request is None or request.first_token is None or not request.used_drafts:
            return None
        seconds = request.last_token - request.arrived
        cause = self._add(Reason.DURATION_ABOVE_OBJECTIVE, "request duration", seconds)
        if cause is None and request.later_tokens >= _LEAST_TOKENS:
            seconds = (request.last_token - request.first_token) / request.later_tokens
            return self._add(Reason.TPOT_ABOVE_OBJECTIVE, "time per token", seconds)
        return cause

    def _add(self, reason: Reason, name: str, seconds: float) -> Cause | None:
        objective = self._objectives.get(reason)
        if objective is None or (bound := objective.add(seconds)) is None:
            return None
        message = (
            f"the upper bound on the p{100 * self._quantile:g} of {name} is {bound:.3g} s, "
            f"above the objective of {objective.limit:g} s"
        )
        return reason.cause(message, bound, objective.limit)
