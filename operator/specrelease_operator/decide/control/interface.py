"""All that the decision asks of a control."""

from collections.abc import Sequence
from typing import Protocol

from specrelease_api.blocks import Day, Pair
from specrelease_api.bundle import Bundle
from specrelease_api.canary import Gate
from specrelease_api.control import Directive
from specrelease_api.status import Revision
from specrelease_evidence.gate import Judgement
from specrelease_evidence.table import Table
from specrelease_operator.decide.placement import Bounds, Placement
from specrelease_operator.decide.receipts import (
    Certification,
)
from specrelease_operator.decide.state import State
from specrelease_operator.world import Pod


class Control(Protocol):
    is_in_place: bool
    """Whether a pod changes K as it serves, and so goes down the ladder before traffic moves."""
    has_shadow: bool
    """Whether it can score proposals without using them."""

    def limits(self, state: State, bundle: Bundle) -> str | None:
        """What is weaker than on our own runtime, in words that follow the engine's name."""

    def has_shim(self, state: State, revision: Revision) -> bool:
        """Whether the revision's pods are to start with one."""

    def kinds(self, sealed: Bundle) -> tuple[bool, ...]:
        """For each of a revision's Deployments, whether its pods always speculate."""

    def certification(self, state: State, revision: Revision) -> Certification: ...

    def pairs(self, state: State, *, last: bool) -> Sequence[Pair]:
        """Those of the current stage."""

    def look(self, table: Table, gate: Gate, day: Day | None) -> Judgement: ...

    def least_room(self, state: State) -> int:
        """The pods that a canary needs beyond those that must serve."""

    def canary_pods(self, state: State, bounds: Bounds) -> int:
        """The candidate's pods that come on top of those that serve."""

    def divide(
        self, state: State, revision: Revision, placed: Placement, bounds: Bounds, *, stays: bool
    ) -> Placement:
        """One move toward the right number of pods of each kind."""

    def direct(self, state: State, placed: Placement, pod: Pod, directive: Directive) -> Directive:
        """What any pod is told, as this one's kind must read it."""
