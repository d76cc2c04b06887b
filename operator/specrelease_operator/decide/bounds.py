"""How many pods there may be, and how few may serve."""

import math
from dataclasses import dataclass

from specrelease_api.release import ReleaseSpec


@dataclass(frozen=True)
class Bounds:
    """As a Deployment reads maxSurge and maxUnavailable."""

    most_pods: int
    least_serving: int

    @classmethod
    def of(cls, spec: ReleaseSpec, *, is_full: bool = False) -> "Bounds":
        def pods(amount: int | str) -> float:
            return amount if isinstance(amount, int) else int(amount[:-1]) * spec.replicas / 100

        surge = math.ceil(pods(spec.rollout.max_surge))
        unavailable = max(math.floor(pods(spec.rollout.max_unavailable)), 0 if surge else 1)
        surge = 0 if is_full and unavailable else surge
        return cls(spec.replicas + surge, max(spec.replicas - unavailable, 0))
