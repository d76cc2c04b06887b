"""Whether the requests that used drafts are still shown to meet their objectives."""

import itertools
import math
from collections import deque
from typing import ClassVar

from specrelease_api.ladder import Cause
from specrelease_api.reasons import Reason
from specrelease_api.triggers import Triggers
from specrelease_pod.governor.requests import OpenRequest
from specrelease_pod.governor.triggers.watch import Watch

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


class _AboveObjective(Watch):
    name: ClassVar[str]

    def __init__(self, settings: Triggers, limit: float | None) -> None:
        super().__init__(settings)
        self._objective = Objective(limit, settings.performance.quantile) if limit else None

    def _add(self, seconds: float) -> Cause | None:
        objective, quantile = self._objective, self.settings.performance.quantile
        if objective is None or (bound := objective.add(seconds)) is None:
            return None
        message = (
            f"the upper bound on the p{100 * quantile:g} of {self.name} is {bound:.3g} s, "
            f"above the objective of {objective.limit:g} s"
        )
        return self.reason.cause(message, bound, objective.limit)


class DurationAboveObjective(_AboveObjective):
    reason, name = Reason.DURATION_ABOVE_OBJECTIVE, "request duration"

    def __init__(self, settings: Triggers) -> None:
        super().__init__(settings, settings.performance.max_request_seconds)

    def judge(self, request: OpenRequest) -> Cause | None:
        return self._add(request.last_token - request.arrived)


class TpotAboveObjective(_AboveObjective):
    reason, name = Reason.TPOT_ABOVE_OBJECTIVE, "time per token"

    def __init__(self, settings: Triggers) -> None:
        super().__init__(settings, settings.performance.max_tpot_seconds)

    def judge(self, request: OpenRequest) -> Cause | None:
        if request.first_token is None or request.later_tokens < _LEAST_TOKENS:
            return None
        return self._add((request.last_token - request.first_token) / request.later_tokens)
