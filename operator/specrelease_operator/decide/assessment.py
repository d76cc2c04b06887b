"""What the current stage's evidence comes to: harm, a pass, or what is still missing."""

from collections.abc import Sequence

from specrelease_api.blocks import Pair
from specrelease_api.bundle import Controller, Policy
from specrelease_api.canary import Gate, Stage
from specrelease_api.findings import Comparison, StageReport, Tally, Verdict
from specrelease_api.ladder import Cause
from specrelease_api.receipts import Saturation
from specrelease_evidence import peak, pods
from specrelease_evidence.gate import due_look, errors_between_revisions, judge
from specrelease_evidence.table import Table
from specrelease_operator.decide.certification import passing_receipts
from specrelease_operator.decide.checks import doubt_about_checks, take_readings
from specrelease_operator.decide.comparison import compare_with_serving
from specrelease_operator.decide.exposure import total
from specrelease_operator.decide.plan import Plan
from specrelease_operator.decide.stock.evidence import joined_pairs


def assess(plan: Plan, stage: Stage, *, last: bool) -> tuple[StageReport, Cause | None]:
    gate = plan.spec.canary.gate
    ours, others = (total(plan.progress.tallies, candidate=side) for side in (True, False))
    report, harm_in_pairs = _take_looks(plan, plan.progress.stages[-1], last=last)
    comparison, harm_beside_serving = compare_with_serving(plan)
    report = report.replace(
        exposure=_percent(ours.speculated_tokens, ours.tokens + others.tokens),
        weight=_percent(ours.requests, ours.requests + others.requests),
        comparison=comparison,
    )
    harms = (
        take_readings(plan),
        errors_between_revisions(
            (ours.errors, ours.requests), (others.errors, others.requests), gate
        ),
        harm_in_pairs,
        harm_beside_serving,
    )
    if harm := next(filter(None, harms), None):
        return report.replace(verdict=Verdict.FAIL, message=harm.message), harm

    verdict, message = _own_verdict(plan, stage, report, ours, last=last)
    least = stage.least_seconds(last=last)
    doubts = (
        _doubt_about_errors(plan, ours, others),
        peak.doubt(report.peak, gate) if report.peak else None,
        _doubt_about_comparison(comparison) if last else None,
        f"the stage lasts {least} s" if plan.seconds_since(report.started_at) < least else None,
    )
    if verdict is Verdict.PASS and (doubt := doubt_about_checks(plan)):
        verdict, message = Verdict.UNAVAILABLE, f"{message}; {doubt}"
    elif verdict is Verdict.PASS and (doubt := next(filter(None, doubts), None)):
        verdict, message = Verdict.INSUFFICIENT, f"{message}; {doubt}"
    elif verdict is Verdict.PASS:
        message = "; ".join(filter(None, (message, *_assurances(report))))
    return report.replace(verdict=verdict, message=message), None


def _take_looks(plan: Plan, report: StageReport, *, last: bool) -> tuple[StageReport, Cause | None]:
    gate, runtime = plan.spec.canary.gate, plan.seals[plan.current.name].runtime
    pairs: Sequence[Pair] = plan.world.pairs.get(plan.trial or "", ())
    if runtime.is_stock:
        pairs = joined_pairs(plan, pairs, last=last)
        gate = gate.replace(peak_concurrency=gate.peak_concurrency or runtime.max_batch)
    size = due_look(gate, len(pairs), judged=report.look.pairs if report.look else 0)
    needs_peak = last and plan.seals[plan.current.name].speculates
    if not size and len(pairs) == report.pairs and needs_peak == (report.peak is not None):
        return report, None

    table, harm = Table.of(pairs), None
    report = report.replace(pairs=len(pairs))
    if size:
        judgement = (pods.judge if runtime.is_stock else judge)(table[:size], gate)
        report, harm = report.replace(look=judgement.look), judgement.harm
    if needs_peak:
        receipts = passing_receipts(plan, plan.current).values()
        replays = [receipt.replay.saturation for receipt in receipts]
        backs_off = _backs_off(plan.seals[plan.current.name].controller, replays)
        replayed = peak.begin(replays, gate, backs_off=backs_off)
        so_far = replayed.replace(live=report.peak and report.peak.live)
        reviewed, harm_at_peak = peak.review(so_far, table, gate)
        report, harm = report.replace(peak=reviewed), harm or harm_at_peak
    return report, harm


def _backs_off(controller: Controller, replays: list[Saturation | None]) -> bool:
    """Whether it would run a full batch at K=0 rather than lose."""
    if controller.schedule:
        cap = min((replay.concurrency for replay in replays if replay), default=0)
        return not any(step.depth and step.up_to_batch >= cap for step in controller.schedule)
    return controller.policy is Policy.ADAPTIVE


def _own_verdict(
    plan: Plan, stage: Stage, report: StageReport, ours: Tally, *, last: bool
) -> tuple[Verdict, str]:
    gate = plan.spec.canary.gate
    if not plan.seals[plan.current.name].speculates:
        return _served_verdict(ours, gate)
    if stage.exposure == 0 and plan.seals[plan.current.name].runtime.is_stock:
        return Verdict.PASS, "nothing was scored: a stock engine uses whatever it proposes"
    if stage.exposure == 0:
        return _shadow_verdict(ours, gate)
    return _last_verdict(report, gate) if last else _early_verdict(report)


def _doubt_about_comparison(comparison: Comparison | None) -> str | None:
    undecided = comparison is not None and comparison.verdict is Verdict.INSUFFICIENT
    return _beside_serving(comparison) if undecided else None


def _assurances(report: StageReport) -> tuple[str | None, ...]:
    return peak.assurance(report.peak) if report.peak else None, _beside_serving(report.comparison)


def _beside_serving(comparison: Comparison | None) -> str | None:
    if comparison is None:
        return None
    if comparison.verdict is Verdict.UNAVAILABLE:
        return f"not compared with the serving revision: {comparison.message}"
    return f"beside the serving revision, {comparison.message}"


def _doubt_about_errors(plan: Plan, ours: Tally, others: Tally) -> str | None:
    """Errors that prove no harm, perhaps for want of a baseline, are still no pass."""
    rate, usual = _percent(ours.errors, ours.requests), _percent(others.errors, others.requests)
    alone = plan.stable is None or plan.is_stable(plan.current)
    if alone or rate <= usual + plan.spec.canary.gate.max_error_increase_points:
        return None
    return f"{rate:g}% of its requests failed, against {usual:g}% of the serving revision's"


def _served_verdict(ours: Tally, gate: Gate) -> tuple[Verdict, str]:
    served = ours.requests - ours.errors + ours.replayed_requests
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
    gathered = f"{report.pairs} of {coming} pairs of blocks" if coming else "no look is left"
    if look is None:
        return Verdict.INSUFFICIENT, gathered
    return look.verdict, f"{gathered}; at {look.pairs}, {look.message}"


def _percent(part: int, whole: int) -> float:
    return round(100 * part / whole, 2) if whole else 0
