"""After promotion, pods still run a pair of blocks now and then, and each is judged as it comes."""

import math

import numpy as np

from specrelease_api.blocks import Pair
from specrelease_api.canary import Gate
from specrelease_api.findings import HoldbackReport
from specrelease_api.ledger import CountedPairs, RevisionLedger, SavedSums
from specrelease_api.reasons import OperatorReason
from specrelease_api.status import Revision
from specrelease_evidence import goodput, holdback, savings
from specrelease_evidence.table import Table
from specrelease_operator.decide.judge.disables import trip
from specrelease_operator.decide.state import State

_RECENT_PAIRS = 20


def watch_promoted(state: State) -> State:
    for revision in state.sealed_revisions:
        if revision.promoted_by:
            state = _watch(state, revision)
    return state


def holdback_percent(state: State, revision: Revision) -> float:
    wealth = holdback.wealth_of(state.ledger.of(revision.name).wealth)
    pairs = revision.holdback.pairs if revision.holdback else 0
    return float(holdback.percent_to_hold_back(wealth, pairs, state.spec.canary.holdback_percent))


def _watch(state: State, revision: Revision) -> State:
    """A pod sends its own pairs in order, and all of them again on each new connection."""
    report, ledger = revision.holdback or HoldbackReport(), state.ledger.of(revision.name)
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
            table = Table.of([pair])
            report, ledger = _count(report, ledger, table, state.spec.canary.gate)
            state = _count_saving(state, revision, pair, table)
        if report.evidence_of_harm >= 1:
            return _raise(state, revision, report)
    if not (through or revision.holdback):
        return state
    counted = tuple(CountedPairs(pod=pod, through=end) for pod, end in through.items())
    kept = {"wealth": ledger.wealth, "usual_load": ledger.usual_load, "counted": counted}
    state = state.with_ledger_of(revision, **kept)
    return state.with_revision(revision, holdback=report)


def _count(
    report: HoldbackReport, ledger: RevisionLedger, table: Table, gate: Gate
) -> tuple[HoldbackReport, RevisionLedger]:
    (log_ratio,), (load,) = goodput.log_ratios(table), table.concurrency
    if not np.isfinite(log_ratio):
        return report, ledger
    usual = holdback.usual_load(np.array(ledger.usual_load or load), load, report.pairs)
    before, loss = holdback.wealth_of(ledger.wealth), gate.allowed_loss_percent
    after = holdback.bet(before, log_ratio, load / usual, report.pairs, loss)
    recent = math.log1p(max(report.recent_gain or 0, -99.99) / 100)
    recent += (log_ratio - recent) / min(report.pairs + 1, _RECENT_PAIRS)
    report = report.replace(
        pairs=report.pairs + 1,
        recent_gain=round(100 * math.expm1(recent), 2),
        evidence_of_harm=math.floor(1e4 * float(holdback.evidence_of_harm(after))) / 1e4,
    )
    return report, ledger.replace(wealth=tuple(after.tolist()), usual_load=round(float(usual), 3))


def _count_saving(state: State, revision: Revision, pair: Pair, table: Table) -> State:
    """It is the release's, so that neither harm nor a new revision starts it afresh."""
    (log_ratio,) = goodput.at_equal_batch(table)
    seconds = pair.demand.seconds - pair.baseline.seconds if pair.demand else 0
    if seconds <= 0 or not np.isfinite(log_ratio):
        return state
    record = state.world.records.get(revision.name)
    devices = (state.spec.replace(template=record.template) if record else state.spec).devices
    seconds *= max(devices.values(), default=1)
    return state.with_ledger(
        saved=savings.add(state.ledger.saved or SavedSums(), seconds, float(log_ratio))
    )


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
