"""The engine: one round is schedule, propose, verify, accept, publish.

Lengths, page ownership, drafts and verdicts are checked first, and then the whole round is
published or none of it is.

The host waits for the device once in a round. A draft model's tokens stay there from each of its
steps to the next and on to the target, and one launch accepts the whole batch's drafts, applies
stop tokens and budgets, and gives the tokens and KV lengths in one read. Log-probabilities are
further copies, queued just before it. Only `minConfidence`, which reads each step of the draft
model to skip the rest, a shadow round and a grammar wait more often.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from operator import sub

from torch import Tensor

from specrelease_pod.depth.costs import Timing
from specrelease_pod.depth.decision import Demand, DepthChoice, Why
from specrelease_pod.depth.policies import DEEPEST, DepthPolicy
from specrelease_pod.depth.signals import Signals
from specrelease_pod.fault import Fault, FaultError, FaultKind, describe
from specrelease_pod.permit import PermitMode
from specrelease_runtime.engine.checks import check_pages, check_proposal, check_request
from specrelease_runtime.engine.drafts import RoundDrafts, segment_for
from specrelease_runtime.engine.ledger import DraftVerdict, Ledger, Settlement, apply, settle
from specrelease_runtime.engine.memory import MemoryLedger
from specrelease_runtime.engine.proposer import (
    Proposal,
    Proposer,
    entries_to_read,
    tap_of,
    unread_of,
)
from specrelease_runtime.engine.request import Finish, Output, Request
from specrelease_runtime.engine.round import Round, Stages
from specrelease_runtime.engine.scheduler import Entry, RoundPlan, Scheduler, can_speculate
from specrelease_runtime.engine.settings import Prefill
from specrelease_runtime.engine.target import LoadedTarget
from specrelease_runtime.engine.verifier import judge
from specrelease_runtime.kernels.noise import NO_TOKEN
from specrelease_runtime.model.batch import Batch, Extent

# One failed round may be speculation's doing, and a second bad luck. A third is the request's.
_REQUEST_PATIENCE = 3
# When no request at all gets through, the device is lost and only a restart helps.
_ENGINE_PATIENCE = 12
_PLAIN, _SHADOW = DepthChoice(0, Why.CONFIGURED), DepthChoice(1, Why.CONFIGURED)


@dataclass(frozen=True, slots=True)
class Result:
    """What a round computed for one request. None of it is visible until it is published."""

    entry: Entry
    proposal: Proposal
    verdict: DraftVerdict


class Engine:
    """Several engines may share one target, and so its pages, if they take turns."""

    def __init__(self, target: LoadedTarget, policy: DepthPolicy) -> None:
        self.target = target
        self.policy = policy
        limits = target.limits
        self.scheduler = Scheduler(target.pool, limits.max_batch, limits.prefill_rows)
        self.memory = MemoryLedger(target)
        self.proposer: Proposer | None = None
        self.slo_seconds = math.inf
        """The objective for a request's mean time per token, by which tokens are timely."""
        self._failed_rounds = 0

    def step(self, mode: PermitMode, deepest: int = DEEPEST) -> Round:
        clock, shadow = time.perf_counter, mode is PermitMode.SHADOW
        started = clock()
        plan, demand, choice = self.schedule(mode, deepest)
        if not plan:
            return Round()
        try:
            scheduled = clock()
            proposals = self.propose(plan, mode)
            proposed = clock()
            drafts = RoundDrafts(plan, proposals, _nothing if shadow else self.policy.worth)
            logits = self.verify(plan, drafts.offered)
            verified = clock()
            results = self.accept(plan, drafts.offered, logits)
            accepted = clock()
            published = self.publish(results)
        except Exception as error:
            return self._abandon(plan, error)
        marks = started, scheduled, proposed, verified, accepted, clock()
        return self._learn(published, results, drafts, demand, choice, marks, shadow=shadow)

    def schedule(
        self, mode: PermitMode, deepest: int = DEEPEST
    ) -> tuple[RoundPlan, Demand, DepthChoice]:
        plan, choice = self.scheduler.schedule(), _PLAIN
        demand = self.scheduler.demand(plan, self.memory.draft_rows)
        eligibility = self.target.settings.prefill is Prefill.ELIGIBLE
        if plan and self.proposer and mode is not PermitMode.OFF:
            if eligibility or any(can_speculate(entry.ledger) for entry in plan):
                choice = _SHADOW if mode is PermitMode.SHADOW else self.policy.choose(demand)
            if mode is PermitMode.ON and choice.depth > deepest:
                choice = choice._replace(depth=deepest)
            plan = self.scheduler.deepen(plan, choice.depth, demand.room, self._chances)
        if eligibility and not choice.depth:
            for entry in plan:
                entry.ledger.may_speculate &= entry.ledger.generated > 0
        return plan, demand, choice

    def propose(self, plan: RoundPlan, mode: PermitMode) -> list[Proposal]:
        proposals = {entry.ledger: Proposal(entry.ledger.draft_length) for entry in plan}
        asked = entries_to_read(plan, self.target.settings.prefill)
        if self.proposer and asked and mode is not PermitMode.OFF:
            try:
                answers = list(zip(asked, self.proposer.propose(asked), strict=True))
            except Exception as error:
                message = f"the proposer raised {describe(error)}"
                raise FaultError(FaultKind.PROPOSER_FAILED, message) from None
            for entry, proposal in answers:
                check_proposal(entry, proposal, self.target.limits.vocabulary)
                proposals[entry.ledger] = proposal
        return list(proposals.values())

    def verify(self, plan: RoundPlan, proposals: Sequence[Proposal]) -> Tensor:
        """The target's [rows, vocabulary] logits for each frontier and draft."""
        extents = []
        for entry, proposal in zip(plan, proposals, strict=True):
            check_pages(entry, self.target.pool)
            tokens = [*entry.ledger.tokens[entry.start : entry.end], *proposal.drafts]
            wanted = len(proposal.drafts) + 1 if entry.samples else 0
            extents.append(Extent(tokens, entry.start, entry.pages, wanted))
        batch, tap = Batch(extents, unread_of(proposals)), tap_of(proposals)
        logits = self.target.model.forward(batch, self.target.kv, tap)
        vocabulary = self.target.limits.vocabulary
        return logits if logits.shape[1] == vocabulary else logits[:, :vocabulary]

    def accept(
        self, plan: RoundPlan, proposals: Sequence[Proposal], logits: Tensor
    ) -> list[Result]:
        pairs = list(zip(plan, proposals, strict=True))
        sampled = [(entry, proposal) for entry, proposal in pairs if entry.samples]
        kernels, algorithm = self.target.model.kernels, self.target.settings.algorithm
        verdicts = iter(judge(kernels, algorithm, logits, sampled) if sampled else ())
        return [
            Result(entry, proposal.on_host(), next(verdicts) if entry.samples else DraftVerdict())
            for entry, proposal in pairs
        ]

    def publish(self, results: Sequence[Result]) -> Round:
        """All of the results that are still current become visible, or none does."""
        current = [result for result in results if result.entry.is_current]
        settlements = [
            settle(it.entry.ledger, it.entry.rows, it.proposal.drafts, it.proposal.read, it.verdict)
            for it in current
        ]
        outputs = [self._commit(*pair) for pair in zip(current, settlements, strict=True)]
        self._failed_rounds = 0
        now = time.monotonic()
        timely = (self._is_timely(it.entry.ledger, now) for it in current)
        return Round(
            outputs=tuple(output for output in outputs if output.tokens or output.finish),
            rows=sum(it.entry.rows + len(it.proposal.drafts) for it in results),
            discarded=len(results) - len(current),
            timely_tokens=sum(len(it.tokens) for it in compress(outputs, timely)),
        )

    def signals(self) -> Signals:
        if self.scheduler.watch.is_due(time.monotonic()):
            self._refresh()
        policy, depths = self.policy, self.target.settings.max_depth
        acceptance, costs = policy.acceptance, policy.costs
        return Signals(
            load=self.scheduler.watch.load,
            headroom_bytes=self.memory.headroom_bytes,
            drift=costs.drift if costs else None,
            utility=costs.utility if costs else None,
            acceptance=tuple(acceptance.posterior().rates[:depths]),
            acceptance_by_traffic=acceptance.by_traffic(),
            decision=policy.decision,
            decisions=dict(policy.log.counts),
        )

    def add(self, request: Request) -> None:
        """Raises ValueError for a request that this engine's release cannot serve."""
        check_request(request, self.target)
        self.scheduler.add(request)

    def cancel(self, request_id: int) -> None:
        if ledger := self.scheduler.find(request_id):
            self._remove(ledger)

    def cancel_all(self) -> None:
        for ledger in list(self.scheduler):
            self._remove(ledger)

    def drop_branches(self) -> None:
        """Every request is left with its committed state, and no result under way can publish."""
        for ledger in self.scheduler:
            self.scheduler.drop_branch(ledger)
            ledger.generation += 1

    def use_proposer(self, proposer: Proposer | None) -> None:
        """Whatever the last one had read counts as unread, so a new one backfills first."""
        self.drop_branches()
        for ledger in self.scheduler:
            if self.proposer:
                self.proposer.forget(ledger.request.id)
            ledger.forget_draft()
        self.proposer = proposer
        self.memory.refresh()

    def _learn(
        self,
        published: Round,
        results: Sequence[Result],
        drafts: RoundDrafts,
        demand: Demand,
        choice: DepthChoice,
        marks: Sequence[float],
        *,
        shadow: bool,
    ) -> Round:
        """Teaches the depth policy and the load model, and completes the round's account."""
        stages, seconds = Stages(*map(sub, marks[1:], marks)), marks[-1] - marks[0]
        depth = 0 if shadow else choice.depth
        outcomes = drafts.score([result.verdict for result in results], shadow=shadow)
        steady = not (demand.prompt_rows or shadow or published.discarded)
        shape = demand.batch, demand.context, depth, drafts.verified
        self.policy.observe(
            Timing(*shape, published.tokens, seconds, stages.propose, steady), outcomes
        )
        if self.scheduler.watch.record(published.rows, len(results), seconds):
            self._refresh()
        return Round(
            outputs=published.outputs,
            depth=depth,
            rows=published.rows,
            prompt_rows=demand.prompt_rows,
            seconds=seconds,
            shadow_proposals=sum(compared for *_, compared, _ in outcomes) if shadow else 0,
            shadow_matches=sum(right for *_, right in outcomes) if shadow else 0,
            discarded=published.discarded,
            stages=stages,
            proposer_rows=drafts.proposer_rows,
            timely_tokens=published.timely_tokens,
            unready=drafts.unready,
            unsupported=choice.why in (Why.UNSUPPORTED, Why.NO_PROFILE),
        )

    def _chances(self, ledger: Ledger) -> Sequence[float]:
        return self.policy.acceptance.posterior(segment_for(ledger)).lower

    def _is_timely(self, ledger: Ledger, now: float) -> bool:
        if ledger.first_token_at is None:
            ledger.first_token_at = now if ledger.generated else None
            return True
        return now - ledger.first_token_at <= self.slo_seconds * (ledger.generated - 1)

    def _refresh(self) -> None:
        drift = self.policy.costs.drift if self.policy.costs else None
        self.scheduler.watch.advance(time.monotonic(), self.scheduler.waiting, drift)
        self.memory.refresh()

    def _commit(self, result: Result, settled: Settlement) -> Output:
        ledger = result.entry.ledger
        # The model or the grammar left no finite logit, which would have happened at any depth.
        if NO_TOKEN in settled.tokens:
            return self._fail(ledger, Finish.DEAD_END if ledger.guide else Finish.ERROR)
        apply(ledger, settled)
        self.target.pool.offer_prefix(ledger.table, ledger.tokens, ledger.target_length)
        self.scheduler.drop_branch(ledger)
        if settled.finish:
            self._remove(ledger)
        rejected, logprobs = settled.proposed - settled.accepted, result.verdict.logprobs
        id_ = ledger.request.id
        return Output(id_, settled.tokens, settled.accepted, rejected, logprobs, settled.finish)

    def _abandon(self, plan: RoundPlan, error: Exception) -> Round:
        self._failed_rounds += 1
        if self._failed_rounds >= _ENGINE_PATIENCE:
            raise RuntimeError(f"round after round fails with {describe(error)}") from None
        fault = error.fault if isinstance(error, FaultError) else None
        if not fault and any(entry.depth for entry in plan):
            fault = Fault(FaultKind.VERIFICATION_FAILED, f"verifying raised {describe(error)}")
        self.drop_branches()
        if fault and fault.kind is FaultKind.CACHE_INVARIANT:
            self.recompute()
        for entry in plan:
            entry.ledger.failed_rounds += 1
        hopeless = [it.ledger for it in plan if it.ledger.failed_rounds >= _REQUEST_PATIENCE]
        outputs = tuple(self._fail(ledger) for ledger in hopeless)
        return Round(outputs, fault=fault, failure=describe(error))

    def recompute(self) -> None:
        """Distrust every KV row: requests go on from their tokens alone."""
        self.target.pool.forget_prefixes()
        for ledger in self.scheduler:
            if ledger.table.pages:
                self.scheduler.preempt(ledger)

    def _fail(self, ledger: Ledger, finish: Finish = Finish.ERROR) -> Output:
        self._remove(ledger)
        return Output(ledger.request.id, finish=finish)

    def _remove(self, ledger: Ledger) -> None:
        self.scheduler.remove(ledger)
        if self.proposer:
            self.proposer.forget(ledger.request.id)


def _nothing(segment: object) -> int:
    """In shadow, no draft gets a row."""
    return 0
