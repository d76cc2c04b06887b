"""The faults of a drill. Each is put in upstream of the check that must catch it.

Only a server that was started to allow drills runs any of this.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from specrelease_api.drill import LATE_RESULT
from specrelease_api.ladder import Rung
from specrelease_api.reasons import Reason
from specrelease_api.receipts import Profile
from specrelease_api.triggers import Triggers
from specrelease_pod.depth.adaptive import Adaptive
from specrelease_pod.depth.load import LoadFit, Sign
from specrelease_pod.depth.policies import DEEPEST, DepthPolicy, Fixed
from specrelease_pod.depth.signals import Signals, Utility
from specrelease_pod.governor.orders import Orders
from specrelease_pod.permit import PermitMode
from specrelease_runtime.certify.keeper import ProfileKeeper
from specrelease_runtime.engine.proposer import Proposal, Proposer
from specrelease_runtime.engine.round import Round
from specrelease_runtime.engine.scheduler import Entry, RoundPlan
from specrelease_runtime.engine.step import Engine, Result
from specrelease_runtime.engine.target import LoadedTarget
from specrelease_runtime.ladder import Ladder
from specrelease_runtime.link import Inject

_OF_THE_PROPOSER = (Reason.PROPOSER_FAILED, Reason.INVALID_PROPOSAL, Reason.DRAFT_CACHE_BEHIND)


class DrilledEngine(Engine):
    def __init__(self, target: LoadedTarget, policy: DepthPolicy) -> None:
        super().__init__(target, policy)
        self.fault: str | None = None
        self._victim: int | None = None
        """The drill's own request, until the fault has struck it."""
        self._forced = policy
        self._triggers = Triggers()

    def inject(self, order: Inject, orders: Orders, ladder: Ladder, keeper: ProfileKeeper) -> None:
        before, self.fault, self._victim = self.fault, order.fault, order.request_id
        if before == order.fault:
            return
        # The live policy might choose K=0, and should learn nothing from a drill.
        depth = self.target.settings.max_depth
        self._forced = Adaptive(depth) if self.fault == Reason.SHAPE_NOT_PROFILED else Fixed(depth)
        self._forced.log, self._triggers = self.policy.log, orders.triggers
        if self.fault == Reason.PROFILE_REFUSED:
            keeper.adopt(Profile(hardware="other hardware", kernel_build="", surface={}))
        elif before == Reason.PROFILE_REFUSED:
            keeper.adopt(orders.profile)
        if self.fault == Reason.PROPOSER_NOT_LOADED:
            _fail_one_load(ladder)
        elif before == Reason.PROPOSER_NOT_LOADED:
            ladder.retry_at = 0.0

    def step(self, mode: PermitMode, deepest: int = DEEPEST) -> Round:
        if self.fault is None:
            return super().step(mode, deepest)
        live, self.policy = self.policy, self._forced
        try:
            round_ = super().step(mode, deepest)
        finally:
            self.policy = live
        # An edit to the release may unset the objective in the middle of its drill.
        if self.fault == Reason.TPOT_ABOVE_OBJECTIVE and self.slo_seconds < math.inf:
            tokens = sum(len(it.tokens) for it in round_.outputs if it.request_id == self._victim)
            time.sleep(1.2 * self.slo_seconds * tokens)
        return round_

    def propose(self, plan: RoundPlan, mode: PermitMode) -> list[Proposal]:
        if self.fault not in _OF_THE_PROPOSER or not self._strike(plan):
            return super().propose(plan, mode)
        sound, self.proposer = self.proposer, _FaultyProposer(self.fault)
        try:
            return super().propose(plan, mode)
        finally:
            self.proposer = sound

    def verify(self, plan: RoundPlan, proposals: Sequence[Proposal]) -> Tensor:
        if self.fault == Reason.VERIFICATION_FAILED and self._strike(plan):
            raise MemoryError
        if self.fault == Reason.AUDIT_MISMATCH and (entry := self._strike(plan)):
            for position in range(entry.start):
                page, slot = divmod(position, self.target.pool.page_tokens)
                _, values = self.target.kv.row(entry.pages[page], slot)
                values.neg_()
        return super().verify(plan, proposals)

    def publish(self, results: Sequence[Result]) -> Round:
        plan = [result.entry for result in results]
        if self.fault == LATE_RESULT and (entry := self._strike(plan)):
            entry.ledger.generation += 1
        if self.fault == Reason.CACHE_INVARIANT and (entry := self._strike(plan)):
            entry.ledger.target_length -= 1
            entry.ledger.draft_length = 0
        if self.fault == Reason.INVALID_VERDICT and (entry := self._strike(plan)):
            results = [_overaccepted(it) if it.entry is entry else it for it in results]
        return super().publish(results)

    def signals(self) -> Signals:
        """Gauges are falsified: really exhausting or flooding a pod would hurt its clients."""
        signals, triggers = super().signals(), self._triggers
        if self.fault:
            signals = replace(signals, decision=self._forced.decision or signals.decision)
        match self.fault:
            case Reason.RESERVE_BREACHED:
                return replace(signals, headroom_bytes=-(1 << 20))
            case Reason.STABILITY_MARGIN_LOW:
                load = LoadFit(arrival_rate=1.1, marginal_seconds=1, signs=(Sign.QUEUE_GROWTH,))
                return replace(signals, load=load, utility=None)
            case Reason.PROFILE_DRIFTED:
                return replace(signals, drift=2 * triggers.performance.max_profile_drift)
            case Reason.GOODPUT_BELOW_BASELINE:
                return replace(signals, utility=Utility(0, 0, 0))
        return signals

    def _strike(self, entries: Sequence[Entry]) -> Entry | None:
        """Once, in the first round in which the drill's request may have drafts."""
        for entry in entries:
            if entry.depth and entry.ledger.request.id == self._victim:
                self._victim = None
                return entry
        return None


class _FaultyProposer:
    def __init__(self, fault: str) -> None:
        self._fault = fault

    def propose(self, entries: Sequence[Entry]) -> list[Proposal]:
        if self._fault == Reason.PROPOSER_FAILED:
            raise MemoryError
        if self._fault == Reason.INVALID_PROPOSAL:
            return [Proposal(entry.end, (0,) * (entry.depth + 1)) for entry in entries]
        return [Proposal(entry.ledger.draft_length) for entry in entries]

    def forget(self, request_id: int) -> None:
        pass


def _overaccepted(result: Result) -> Result:
    verdict = replace(result.verdict, accepted=len(result.proposal.drafts) + 1)
    return replace(result, verdict=verdict)


def _fail_one_load(ladder: Ladder) -> None:
    load = ladder.load

    def failing() -> Proposer | None:
        ladder.load = load
        raise MemoryError("out of memory")

    ladder.load = failing
    while ladder.step_toward(Rung.UNLOADED):
        pass
