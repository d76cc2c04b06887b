"""After promotion, pods still run a pair of blocks now and then, and each is judged as it comes."""

import math
from datetime import UTC, datetime

import numpy as np

from specrelease_api.blocks import Block, Pair
from specrelease_api.findings import HoldbackReport
from specrelease_api.reasons import OperatorReason
from specrelease_api.status import Revision
from specrelease_evidence import holdback
from specrelease_operator.decide.plan import Plan
from specrelease_operator.decide.triggers import trip

_RECENT_PAIRS = 20


def watch_promoted(plan: Plan) -> None:
    for revision in plan.sealed_revisions:
        if not revision.promoted_by:
            continue
        report = revision.holdback or HoldbackReport()
        for pair in plan.world.pairs.get(revision.release_id or "", ()):
            # Pods repeat their pairs to a new operator. One from the future waits for its time.
            if _counted_through(report) < pair.ended_at <= plan.now.timestamp():
                report = _count(report, pair, plan.spec.canary.gate.allowed_loss_percent)
                plan.amend(revision, holdback=report)
            if report.evidence_of_harm >= 1:
                _raise(plan, revision, report)
                break


def holdback_percent(plan: Plan, revision: Revision) -> float:
    evidence = revision.holdback.evidence_of_harm if revision.holdback else 0
    return float(holdback.percent_to_hold_back(evidence, plan.spec.canary.holdback_percent))


def _counted_through(report: HoldbackReport) -> float:
    """Times are stored to the microsecond, so this rounds up."""
    return report.last_pair_time.timestamp() + 1e-5 if report.last_pair_time else 0


def _count(report: HoldbackReport, pair: Pair, loss_percent: float) -> HoldbackReport:
    report = report.replace(last_pair_time=datetime.fromtimestamp(pair.ended_at, UTC))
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
