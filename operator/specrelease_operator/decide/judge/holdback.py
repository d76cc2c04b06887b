"""After promotion, pods still run a pair of blocks now and then, and each is judged as it comes."""

import math

import numpy as np

from specrelease_api.blocks import Block, Pair
from specrelease_api.canary import Gate
from specrelease_api.findings import HoldbackReport
from specrelease_api.ledger import CountedPairs
from specrelease_api.reasons import OperatorReason
from specrelease_api.status import Revision
from specrelease_evidence import holdback
from specrelease_operator.decide.judge.disables import trip
from specrelease_operator.decide.state import State

_RECENT_PAIRS = 20
_Wealth = tuple[float, ...]


def watch_promoted(state: State) -> State:
    for revision in state.sealed_revisions:
        if revision.promoted_by:
            state = _watch(state, revision)
    return state


def holdback_percent(state: State, revision: Revision) -> float:
    evidence = revision.holdback.evidence_of_harm if revision.holdback else 0
    return float(holdback.percent_to_hold_back(evidence, state.spec.canary.holdback_percent))


def _watch(state: State, revision: Revision) -> State:
    """A pod sends its own pairs in order, and all of them again on each new connection."""
    report, ledger = revision.holdback or HoldbackReport(), state.ledger.of(revision.name)
    wealth = ledger.wealth
    pairs = state.world.pairs.get(revision.release_id or "", ())
    # Revisions may share a release ID, so each takes only its own pods' pairs.
    pods = {pod.name for pod in state.world.pods_of(revision.name)}
    heard = pods | {pair.pod for pair in pairs}
    through = {it.pod: it.through for it in ledger.counted if it.pod in heard}
    # Times are stored to the microsecond, so this rounds up.
    began = report.last_pair_time.timestamp() + 1e-5 if report.last_pair_time else 0
    for pair in pairs:
        if pair.pod is None or not (pair.pod in pods or pair.pod in through):
            continue
        # One from the future waits for its time.
        if max(began, through.get(pair.pod, 0)) < pair.ended_at <= state.now.timestamp():
            through[pair.pod] = pair.ended_at
            report, wealth = _count(report, wealth, pair, state.spec.canary.gate)
        if report.evidence_of_harm >= 1:
            return _raise(state, revision, report)
    if not (through or revision.holdback):
        return state
    counted = tuple(CountedPairs(pod=pod, through=end) for pod, end in through.items())
    state = state.with_ledger_of(revision, wealth=wealth, counted=counted)
    return state.with_revision(revision, holdback=report)


def _count(
    report: HoldbackReport, wealth: _Wealth, pair: Pair, gate: Gate
) -> tuple[HoldbackReport, _Wealth]:
    speculative, baseline = _goodput(pair.speculative), _goodput(pair.baseline)
    if not (speculative and baseline):
        return report, wealth
    log_ratio = math.log(speculative / baseline)
    before = np.array(wealth or holdback.NO_WEALTH)
    after = holdback.bet(before, np.array(log_ratio), report.pairs, gate.allowed_loss_percent)
    recent = math.log1p(max(report.recent_gain or 0, -99.99) / 100)
    recent += (log_ratio - recent) / min(report.pairs + 1, _RECENT_PAIRS)
    report = report.replace(
        pairs=report.pairs + 1,
        recent_gain=round(100 * math.expm1(recent), 2),
        evidence_of_harm=math.floor(1e4 * float(holdback.evidence_of_harm(after))) / 1e4,
    )
    return report, tuple(after.tolist())


def _goodput(block: Block) -> float:
    return block.tokens / block.request_seconds if block.request_seconds else 0


def _raise(state: State, revision: Revision, report: HoldbackReport) -> State:
    loss = state.spec.canary.gate.allowed_loss_percent
    cause = OperatorReason.HOLDBACK_BELOW_BASELINE.cause(
        f"speculation now lowers goodput by more than {loss:g}%; "
        f"the holdback's recent pairs average {report.recent_gain:+.1f}%",
        observed=report.recent_gain,
        threshold=-loss,
    )
    # Whatever lets it speculate again is judged on new pairs alone.
    state = state.with_revision(revision, holdback=HoldbackReport(last_pair_time=state.now))
    return trip(state.with_ledger_of(revision, wealth=(), counted=()), revision, cause)
