"""Live: each pod changes K as it serves, and so is its own baseline."""

from collections.abc import Sequence

from specrelease_api.blocks import Day, Pair
from specrelease_api.bundle import Bundle
from specrelease_api.canary import Gate
from specrelease_api.control import Directive
from specrelease_api.status import Revision
from specrelease_evidence.gate import Judgement, judge
from specrelease_evidence.table import Table
from specrelease_operator.decide.placement import Bounds, Placement
from specrelease_operator.decide.receipts import Certification, one_pod_of_each_uncertified_class
from specrelease_operator.decide.state import State
from specrelease_operator.world import Pod


class Live:
    is_in_place = True
    has_shadow = True

    def limits(self, state: State, bundle: Bundle) -> str | None:
        return None

    def has_shim(self, state: State, revision: Revision) -> bool:
        return False

    def kinds(self, sealed: Bundle) -> tuple[bool, ...]:
        return (False,)

    def certification(self, state: State, revision: Revision) -> Certification:
        """A pod keeps its receipt while it is asked, so one that failed is not made again."""
        pods = one_pod_of_each_uncertified_class(state, revision).values()
        made = ((it.report.receipt, it.name) for it in pods if it.report and it.report.receipt)
        return Certification(asked=tuple(pod.name for pod in pods), offered=tuple(made))

    def pairs(self, state: State, *, last: bool) -> Sequence[Pair]:
        return state.world.pairs.get(state.trial or "", ())

    def look(self, table: Table, gate: Gate, day: Day | None) -> Judgement:
        return judge(table, gate, day)

    def least_room(self, state: State) -> int:
        return 0

    def canary_pods(self, state: State, bounds: Bounds) -> int:
        return 0

    def divide(
        self, state: State, revision: Revision, placed: Placement, bounds: Bounds, *, stays: bool
    ) -> Placement:
        return placed

    def direct(self, state: State, placed: Placement, pod: Pod, directive: Directive) -> Directive:
        return directive
