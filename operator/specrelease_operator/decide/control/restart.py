"""Restart: a pod either always speculates or never does, so the ladder is walked between pods."""

import math
from collections.abc import Sequence
from dataclasses import replace

from specrelease_api.blocks import MOST_PAIRS, Day, Pair
from specrelease_api.bundle import Bundle
from specrelease_api.canary import Gate
from specrelease_api.compatibility import why_not_live, why_shim_failed
from specrelease_api.control import HEARTBEAT_SECONDS, Directive, Grant, Mode
from specrelease_api.ladder import Rung, lowest
from specrelease_api.status import Revision
from specrelease_evidence import pods as across_pods
from specrelease_evidence.gate import Judgement
from specrelease_evidence.table import Table
from specrelease_operator.decide.control.probes import probe_pods
from specrelease_operator.decide.placement import Bounds, Placement
from specrelease_operator.decide.receipts import Certification, passing_receipts
from specrelease_operator.decide.rungs import ceiling
from specrelease_operator.decide.state import State
from specrelease_operator.world import Pod

_LIMITS = (
    "keeps the K that it is started with. A rollback goes on speculating until target-only "
    "pods have started and open streams have ended. The baseline is other pods, exposure "
    "holds only on average, and the promise is Distribution. There is no shadow scoring, "
    "audit, rollback drill, replay at the batch cap or holdback, and spec.triggers is not "
    "armed"
)

Kinds = tuple[int, int]
"""Target-only pods, and pods that speculate."""


class Restart:
    is_in_place = False
    has_shadow = False

    def limits(self, state: State, bundle: Bundle) -> str | None:
        why = why_not_live(bundle, state.receipts)
        return f"{_LIMITS}. It is not switched live because {why}" if why else _LIMITS

    def has_shim(self, state: State, revision: Revision) -> bool:
        return False

    def kinds(self, sealed: Bundle) -> tuple[bool, ...]:
        return (False, True) if sealed.speculates else (False,)

    def certification(self, state: State, revision: Revision) -> Certification:
        if passing_receipts(state, revision):
            return Certification()
        sealed = state.seals[revision.name]
        return probe_pods(state, revision, self.kinds(sealed), why_not_live(sealed, state.receipts))

    def pairs(self, state: State, *, last: bool) -> Sequence[Pair]:
        """Each pod reports halves. A stretch waits until every pod has had time to report it."""
        gate, settled = state.spec.canary.gate, state.now.timestamp() - 2 * HEARTBEAT_SECONDS
        halves = state.world.pairs.get(state.trial or "", ())
        pairs = across_pods.join((half for half in halves if half.ended_at < settled), gate)
        return across_pods.at_load(pairs, (gate.min_concurrency or 0) if last else 0)[:MOST_PAIRS]

    def look(self, table: Table, gate: Gate, day: Day | None) -> Judgement:
        return across_pods.judge(table, gate)

    def least_room(self, state: State) -> int:
        """It takes one pod of each kind."""
        if not (state.on_trial and _may_speculate(state, state.current)):
            return 0
        return 1 if state.stable in (None, state.current) else 2

    def canary_pods(self, state: State, bounds: Bounds) -> int:
        """They are out of the traffic between their turns."""
        if not (least := self.least_room(state)):
            return 0
        entered, replicas = len(state.progress.stages), state.spec.replicas
        exposure = state.spec.canary.stages[entered - 1].exposure if entered else 0
        room = bounds.most_pods - bounds.least_serving - least + 1
        return min(max(math.ceil(exposure * replicas / 100), 1), room, replicas)

    def divide(
        self, state: State, revision: Revision, placed: Placement, bounds: Bounds, *, stays: bool
    ) -> Placement:
        name = revision.name
        if not state.seals[name].speculates:
            return placed
        if _has_only_failed_shims(state, name):
            kinds, aim = (0, 0), (placed.replicas[name], 0)
        elif stays:
            aim = _aim(state, revision, placed.replicas[name], self.canary_pods(state, bounds))
            kinds = _step_toward(state, placed, name, aim, bounds)
        else:
            kinds = _shrunk(state, name, placed.replicas[name])
            aim = kinds[0], 0
        is_carrying = kinds[1] > aim[1] or (kinds[1] and not kinds[0])
        return replace(
            placed,
            replicas={**placed.replicas, name: sum(kinds)},
            speculating={**placed.speculating, name: kinds[1]},
            carrying=placed.carrying | {name} if is_carrying else placed.carrying,
            is_changing=placed.is_changing or (stays and kinds != aim),
        )

    def direct(self, state: State, placed: Placement, pod: Pod, directive: Directive) -> Directive:
        grant = directive.grant
        if not pod.speculative:
            # In mode Blocks it measures the baseline. Only pods as they would serve are timed.
            timed = grant.timed and grant.mode not in (Mode.BLOCKS, Mode.SHADOW)
            rung = lowest(directive.rung, Rung.TARGET_ONLY)
            return directive.replace(rung=rung, grant=grant.replace(timed=timed))
        is_held = grant.mode is not Mode.ON or directive.rung is not Rung.ENABLED
        if is_held and pod.revision in placed.carrying and pod.serves and not pod.withheld:
            # No other pod can take its requests yet. It leaves when its Deployment shrinks.
            return directive.replace(
                rung=Rung.ENABLED, grant=Grant(mode=Mode.ON, trial=state.trial)
            )
        if grant.mode is not Mode.BLOCKS:
            return directive
        seconds = max(state.seconds_since(state.progress.stages[-1].started_at), 1)
        tokens = sum(tally.tokens for tally in state.ledger.tallies)
        pace = tokens / seconds / max(sum(other.serves for other in state.world.pods), 1)
        return directive.replace(grant=grant.replace(pod_tokens_per_second=round(pace, 2)))


def _may_speculate(state: State, revision: Revision) -> bool:
    return state.seals[revision.name].speculates and ceiling(state, revision)[1] is None


def _has_only_failed_shims(state: State, name: str) -> bool:
    """They go at once: a rolling update would keep their devices until others had started."""
    pods = [pod for pod in state.world.pods_of(name) if not pod.stopping]
    sealed = state.seals[name]
    has_refused = any(it.report and it.report.obstacle and not it.report.agent for it in pods)
    has_failed = has_refused or any(
        why_shim_failed(sealed, it.problem) for it in pods if not it.speculative
    )
    return sealed.has_shim and has_failed and not any(pod.serves for pod in pods)


def _aim(state: State, revision: Revision, pods: int, canaries: int) -> Kinds:
    if not pods or not _may_speculate(state, revision):
        return pods, 0
    if revision.promoted_by:
        return (0, pods) if passing_receipts(state, revision) else (max(pods - 1, 1), 1)
    return (max(pods - canaries, 1), canaries) if revision.name == state.current.name else (pods, 0)


def _live(state: State, name: str) -> tuple[Kinds, Kinds]:
    """The Deployments' sizes, and how many of each one's pods serve."""
    both = state.world.deployments.get(name)
    sizes = (both.replicas - both.speculating, both.speculating) if both else (0, 0)
    serving = [pod.speculative for pod in state.world.pods_of(name) if pod.serves]
    return sizes, (min(serving.count(False), sizes[0]), min(serving.count(True), sizes[1]))


def _step_toward(state: State, placed: Placement, name: str, aim: Kinds, bounds: Bounds) -> Kinds:
    sizes, serving = _live(state, name)
    others = {other: pods for other, pods in placed.replicas.items() if other != name}
    reached = (other for other in others if placed.selected in (None, other))
    elsewhere = sum(min(state.world.serving(other), others[other]) for other in reached)
    spare = max(elsewhere + sum(serving) - bounds.least_serving, 0)
    kinds = []
    for size, ready, goal in zip(sizes, serving, aim, strict=True):
        kinds.append(min(size, max(goal, ready - spare)))
        spare -= max(ready - kinds[-1], 0)
    taken = sum(others.values()) - sum(placed.standby.values())
    # Placement may have found room that the bounds do not show, in the place of broken pods.
    most = max(bounds.most_pods - taken, placed.replicas[name])
    for kind, goal in enumerate(aim):
        kinds[kind] += max(min(goal - kinds[kind], most - sum(kinds)), 0)
    return kinds[0], kinds[1]


def _shrunk(state: State, name: str, pods: int) -> Kinds:
    """On its way out it starts nothing, and keeps what serves, target-only pods first."""
    sizes, serving = _live(state, name)
    speculating = min(sizes[1], max(pods - serving[0], 0))
    return min(sizes[0], pods - speculating), speculating
