"""How many pods each revision has, which of them get requests, and the bounds on both."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from specrelease_api.release import ReleaseSpec
from specrelease_operator.world import Split, World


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


@dataclass(frozen=True)
class Placement:
    selected: str | None
    """The only revision that the Service selects, unless it selects them all."""
    split: Split | None
    replicas: Mapping[str, int] = field(default_factory=dict)
    speculating: Mapping[str, int] = field(default_factory=dict)
    """Those of the replicas that always speculate."""
    standby: Mapping[str, int] = field(default_factory=dict)
    carrying: frozenset[str] = frozenset()
    """Revisions whose speculating pods cannot be spared yet, whatever their ceiling."""
    evictions: tuple[str, ...] = ()
    is_changing: bool = False

    def pods_of_kind(self, revision: str, *, speculative: bool) -> int:
        speculating = self.speculating.get(revision, 0)
        return speculating if speculative else self.replicas.get(revision, 0) - speculating

    def reaches(self, world: World, revision: str) -> bool:
        """Whether requests will. A route counts only once it has taken our weights."""
        routed = world.split.revision if self.split and world.split else None
        return self.selected in (None, revision) or revision == routed
