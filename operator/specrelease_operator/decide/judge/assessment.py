"""What the current stage's evidence comes to: harm, a pass, or what is still missing."""

from specrelease_api.blocks import Day
from specrelease_api.bundle import Controller, Policy
from specrelease_api.canary import Gate, Stage
from specrelease_api.findings import Comparison, StageReport, Verdict
from specrelease_api.ladder import Cause
from specrelease_api.ledger import Tally
from specrelease_api.names import PROMOTE
from specrelease_api.reasons import OperatorReason
from specrelease_api.receipts import Saturation
from specrelease_evidence import peak
from specrelease_evidence.gate import due_look
from specrelease_evidence.table import Table
from specrelease_operator.decide.control import control_of
from specrelease_operator.decide.judge import outcomes
from specrelease_operator.decide.judge.checks import doubt_about_checks
from specrelease_operator.decide.judge.comparison import awaits_comparison, compare_with_serving
from specrelease_operator.decide.judge.exposure import total
from specrelease_operator.decide.receipts import passing_receipts
from specrelease_operator.decide.state import State

_FATAL_TRIPS = 3
_BESIDE = "beside the serving revision,"
_UNCOUNTED = "refusals and hang-ups were not compared, since some pods are too old to count them"


def assess(
    state: State, stage: Stage, failed_check: Cause | None, *, last: bool
) -> tuple[StageReport, Cause | None]:
    ours, others = (total(state.ledger.tallies, candidate=side) for side in (True, False))
    report, harms_in_pairs = _look(state, state.progress.stages[-1], last=last)
    comparison, harms_beside_serving = compare_with_serving(state)
    report = report.replace(
        outcomes=outcomes.both_sides(state),
        exposure=_percent(ours.speculated_tokens, ours.tokens + others.tokens),
        weight=_percent(ours.requests, ours.requests + others.requests),
        comparison=comparison,
    )
    checks = (
        failed_check,
        *outcomes.harms(state),
        *harms_in_pairs,
        *harms_beside_serving,
        _keeps_tripping(state),
    )
    if harms := [harm for harm in checks if harm]:
        message = "; ".join(harm.message for harm in harms)
        return report.replace(verdict=Verdict.FAIL, message=message), harms[0]

    verdict, message = _own_verdict(state, stage, report, ours, last=last)
    awaited = comparison if awaits_comparison(state, stage) else None
    if awaited and awaited.verdict is Verdict.UNAVAILABLE:
        # Said at once, since a person may be waiting to replace a revision that is broken.
        verdict, message = Verdict.UNAVAILABLE, f"{message}; {_no_comparison(state, awaited)}"
    elif verdict is Verdict.PASS and (doubt := doubt_about_checks(state)):
        verdict, message = Verdict.UNAVAILABLE, f"{message}; {doubt}"
    elif verdict is Verdict.PASS and (doubt := _doubt(state, stage, report, awaited, last=last)):
        verdict, message = Verdict.INSUFFICIENT, f"{message}; {doubt}"
    elif verdict is Verdict.PASS:
        message = "; ".join(filter(None, (message, *_assurances(report))))
    return report.replace(verdict=verdict, message=message), None


def _doubt(
    state: State, stage: Stage, report: StageReport, awaited: Comparison | None, *, last: bool
) -> str | None:
    least = stage.least_seconds(last=last)
    doubts = (
        outcomes.doubt(state),
        _doubt_about_suspensions(state),
        peak.doubt(report.peak, state.spec.canary.gate) if report.peak else None,
        _no_comparison(state, awaited) if awaited and awaited.verdict is not Verdict.PASS else None,
        f"the stage lasts {least} s" if state.seconds_since(report.started_at) < least else None,
    )
    return next(filter(None, doubts), None)


def _keeps_tripping(state: State) -> Cause | None:
    """The pair in which a trigger fires is thrown away, so no look sees what set it off."""
    for tally in state.ledger.tallies:
        if (trips := tally.trips) and trips.count >= _FATAL_TRIPS:
            message = (
                f"pod {tally.pod} suspended speculation {trips.count} times in this stage, "
                f"last for {trips.reason_code}"
            )
            return OperatorReason.KEEPS_TRIPPING.cause(message, trips.count, _FATAL_TRIPS)
    return None


def _doubt_about_suspensions(state: State) -> str | None:
    pods = state.world.pods_of(state.current.name)
    held = next((pod for pod in pods if pod.report and pod.report.suspended_for), None)
    return f"pod {held.name} has yet to come back from a suspension" if held else None


def _look(state: State, report: StageReport, *, last: bool) -> tuple[StageReport, list[Cause]]:
    control = control_of(state, state.bundle)
    gate, pairs = state.spec.canary.gate, control.pairs(state, last=last)
    # Replayed traffic has a load of its own.
    wants_day = last and gate.goes_by_the_day and not state.spec.canary.replay
    day, judged = _last_day(state) if wants_day else None, report.look
    size = due_look(gate, len(pairs), judged=judged.pairs if judged else 0)
    if day and judged and judged.curve and not judged.day and judged.pairs <= len(pairs):
        size = size or judged.pairs  # The day has only now become known.
    needs_peak = last and state.bundle.speculates
    if not size and len(pairs) == report.pairs and needs_peak == (report.peak is not None):
        return report, []

    table, harms = Table.of(pairs), []
    report = report.replace(pairs=len(pairs))
    if needs_peak:
        receipts = passing_receipts(state, state.current).values()
        replays = [receipt.replay.saturation for receipt in receipts]
        backs_off = _backs_off(state.bundle.controller, replays)
        cap = state.bundle.runtime.max_batch
        replayed = peak.begin(replays, gate, day, backs_off=backs_off, cap=cap)
        so_far = replayed.replace(live=report.peak and report.peak.live)
        spread = 0 if control.is_in_place else gate.assumed_pod_spread_percent
        reviewed, harms_at_peak = peak.review(so_far, table, gate, spread)
        report, harms = report.replace(peak=reviewed), list(harms_at_peak)
    if size:
        judgement = control.look(table[:size], gate, day)
        look, harms = judgement.look, [*judgement.harms, *harms]
        if wants_day and not day and report.peak:
            look = peak.with_no_day(look, table[:size], report.peak, gate)
        report = report.replace(look=look)
    return report, harms


def _last_day(state: State) -> Day | None:
    """That of the busiest pod."""
    days = (pod.report.meter.day for pod in state.world.pods if pod.report)
    served = (day for day in days if day and day.peak and day.demand.request_seconds)
    return max(served, key=lambda day: day.demand.request_seconds, default=None)


def _backs_off(controller: Controller, replays: list[Saturation | None]) -> bool:
    """Whether it would run a full batch at K=0 rather than lose."""
    if controller.schedule:
        cap = min((replay.concurrency for replay in replays if replay), default=0)
        return not any(step.depth and step.up_to_batch >= cap for step in controller.schedule)
    return controller.policy is Policy.ADAPTIVE


def _own_verdict(
    state: State, stage: Stage, report: StageReport, ours: Tally, *, last: bool
) -> tuple[Verdict, str]:
    gate = state.spec.canary.gate
    if not state.bundle.speculates:
        return _served_verdict(ours, gate)
    if stage.exposure == 0 and not control_of(state, state.bundle).has_shadow:
        return Verdict.PASS, "nothing was scored: a stock engine uses whatever it proposes"
    if stage.exposure == 0:
        return _shadow_verdict(ours, gate)
    return _last_verdict(report, gate) if last else _early_verdict(report)


def _no_comparison(state: State, comparison: Comparison) -> str:
    unavailable = comparison.verdict is Verdict.UNAVAILABLE
    opening = "not compared with the serving revision:" if unavailable else _BESIDE
    by_hand = f"only the annotation {PROMOTE}={state.attempt} promotes it without that proof"
    return f"{opening} {comparison.message}; {by_hand}"


def _assurances(report: StageReport) -> tuple[str | None, ...]:
    comparison, counted = report.comparison, report.outcomes
    passed = comparison is not None and comparison.verdict is Verdict.PASS
    return (
        peak.assurance(report.peak) if report.peak else None,
        f"{_BESIDE} {comparison.message}" if comparison and passed else None,
        _UNCOUNTED if comparison and counted and counted.partial else None,
    )


def _served_verdict(ours: Tally, gate: Gate) -> tuple[Verdict, str]:
    served = ours.outcomes.served + ours.replayed_requests
    verdict = Verdict.PASS if served >= gate.min_requests else Verdict.INSUFFICIENT
    return verdict, f"{served} of {gate.min_requests} requests served"


def _shadow_verdict(ours: Tally, gate: Gate) -> tuple[Verdict, str]:
    scored = ours.shadow_proposals
    if scored < gate.shadow_proposals:
        return Verdict.INSUFFICIENT, f"{scored} of {gate.shadow_proposals} proposals scored"
    right = _percent(ours.shadow_matches, scored)
    return Verdict.PASS, f"{scored} proposals scored, {right:.0f}% of them starting right"


def _early_verdict(report: StageReport) -> tuple[Verdict, str]:
    if not report.pairs:
        return Verdict.INSUFFICIENT, "no pair of blocks has been measured yet"
    return Verdict.PASS, f"no harm shown; pairs of blocks: {report.pairs}"


def _last_verdict(report: StageReport, gate: Gate) -> tuple[Verdict, str]:
    look = report.look
    if look is not None and look.verdict is Verdict.PASS:
        load = f" at a concurrency of {look.load.low:g} to {look.load.high:g}" if look.load else ""
        return look.verdict, f"{look.message}, on {look.pairs} pairs{load}"
    coming = next((size for size in gate.looks if look is None or size > look.pairs), None)
    gathered = f"{report.pairs} of {coming} pairs of blocks" if coming else "no analysis is left"
    if look is None:
        return Verdict.INSUFFICIENT, gathered
    return look.verdict, f"{gathered}; at {look.pairs}, {look.message}"


def _percent(part: int, whole: int) -> float:
    return round(100 * part / whole, 2) if whole else 0
