"""After promotion, pods still run a pair of blocks now and then, and each is judged as it comes."""

import math

import numpy as np

from specrelease_api.blocks import Block, Pair
from specrelease_api.findings import CountedPairs, HoldbackReport
from specrelease_api.reasons import OperatorReason
from specrelease_api.status import Revision
from specrelease_evidence import holdback
from specrelease_operator.decide.plan import Plan
from specrelease_operator.decide.triggers import trip

_RECENT_PAIRS = 20


def watch_promoted(plan: Plan) -> None:
    for revision in plan.sealed_revisions:
        if revision.promoted_by:
            _watch(plan, revision)


def holdback_percent(plan: Plan, revision: Revision) -> float:
    evidence = revision.holdback.evidence_of_harm if revision.holdback else 0
    return float(holdback.percent_to_hold_back(evidence, plan.spec.canary.holdback_percent))


def _watch(plan: Plan, revision: Revision) -> None:
    """A pod sends its own pairs in order, and all of them again on each new connection."""
    report = revision.holdback or HoldbackReport()
    pairs = plan.world.pairs.get(revision.release_id or "", ())
    # Revisions may share a release ID, so each takes only its own pods' pairs.
    pods = {pod.name for pod in plan.world.pods_of(revision.name)}
    heard = pods | {pair.pod for pair in pairs}
    through = {it.pod: it.through for it in report.counted if it.pod in heard}
    # Times are stored to the microsecond, so this rounds up.
    began = report.last_pair_time.timestamp() + 1e-5 if report.last_pair_time else 0
    for pair in pairs:
        if pair.pod is None or not (pair.pod in pods or pair.pod in through):
            continue
        # One from the future waits for its time.
        if max(began, through.get(pair.pod, 0)) < pair.ended_at <= plan.now.timestamp():
            through[pair.pod] = pair.ended_at
            report = _count(report, pair, plan.spec.canary.gate.allowed_loss_percent)
        if report.evidence_of_harm >= 1:
            _raise(plan, revision, report)
            return
    if through or revision.holdback:
        counted = tuple(CountedPairs(pod=pod, through=end) for pod, end in through.items())
        plan.amend(revision, holdback=report.replace(counted=counted))


def _count(report: HoldbackReport, pair: Pair, loss_percent: float) -> HoldbackReport:
    speculative, baseline = _goodput(pair.speculative), _goodput(pair.baseline)
    if not (speculative and baseline):
        return report
    log_ratio = math.log(speculative / baseline)
    before = np.array(report.wealth or holdback.NO_WEALTH)
    wealth = holdback.bet(before, np.array(log_ratio), report.pairs, loss_percent)
    recent = math.log1p(max(report.recent_gain or 0, -99.99) / 100)
    recent += (log_ratio - recent) / min(report.pairs + 1, _RECENT_PAIRS)
    return report.replace(
        pairs=report.pairs + 1,
        recent_gain=round(100 * math.expm1(recent), 2),
        evidence_of_harm=math.floor(1e4 * float(holdback.evidence_of_harm(wealth))) / 1e4,
        wealth=tuple(wealth.tolist()),
    )


def _goodput(block: Block) -> float:
    return block.tokens / block.request_seconds if block.request_seconds else 0


def _raise(plan: Plan, revision: Revision, report: HoldbackReport) -> None:
    loss = plan.spec.canary.gate.allowed_loss_percent
    cause = OperatorReason.HOLDBACK_BELOW_BASELINE.cause(
        f"speculation now lowers goodput by more than {loss:g}%; "
        f"the holdback's recent pairs average {report.recent_gain:+.1f}%",
        observed=report.recent_gain,
        threshold=-loss,
    )
    # Whatever lets it speculate again is judged on new pairs alone.
    plan.amend(revision, holdback=HoldbackReport(last_pair_time=plan.now))
    trip(plan, plan.revisions[revision.name], cause)
