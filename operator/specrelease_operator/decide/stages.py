"""The stages of an attempt: measure, judge, and then advance, wait or abort."""

from datetime import timedelta
from typing import Literal

from specrelease_api.canary import Gate, OnInconclusive, Stage
from specrelease_api.ladder import Cause, Rung, Trigger
from specrelease_api.status import StageReport, Tally, Verdict
from specrelease_evidence.gate import due_look, errors_between_revisions, judge
from specrelease_operator.decide.certification import passing_receipts
from specrelease_operator.decide.checks import doubt_about_checks, take_readings
from specrelease_operator.decide.exposure import count_traffic, grant_allowances, total
from specrelease_operator.decide.latches import set_latch
from specrelease_operator.decide.plan import Notice, Obstacle, Plan

_INCONCLUSIVE_RUNGS = {
    OnInconclusive.TARGET_ONLY: Rung.TARGET_ONLY,
    OnInconclusive.ROLLBACK: Rung.PRIOR_RELEASE,
}


def run_stage(plan: Plan) -> None:
    if not plan.on_trial or not passing_receipts(plan, plan.current):
        return
    if plan.progress.skip_stages:
        _promote(plan, "Hand")
    elif plan.progress.stages:
        _run(plan)
    elif not hold_on(plan):
        _advance(plan)


def current_stage(plan: Plan) -> Stage | None:
    return plan.spec.canary.stages[len(plan.progress.stages) - 1] if plan.trial else None


def has_looks_left(plan: Plan) -> bool:
    """Past its last look a stage could no longer see harm, so it stops speculating."""
    look = plan.progress.stages[-1].look
    return look is None or look.pairs < plan.spec.canary.gate.looks[-1]


def hold_on(plan: Plan) -> str | None:
    """The setting that keeps the canary where it is, if any does."""
    if plan.spec.max_state is not Rung.ENABLED and plan.seals[plan.current.name].speculates:
        return f"spec.maxState is {plan.spec.max_state}"
    return "spec.canary.paused is set" if plan.spec.canary.paused else None


def _run(plan: Plan) -> None:
    stages = plan.spec.canary.stages
    stage = stages[len(plan.progress.stages) - 1]
    count_traffic(plan)
    grant_allowances(plan, stage.exposure)
    last = stage is stages[-1]
    report, harm = _assess(plan, stage, last=last)

    held = hold_on(plan)
    allowed = timedelta(seconds=stage.least_seconds(last=last) + stage.deadline_seconds)
    deadline = report.deadline or plan.now + allowed
    report = report.replace(deadline=None if held else deadline)
    plan.progress = plan.progress.replace(stages=(*plan.progress.stages[:-1], report))
    proven = report.look is not None and report.look.verdict is Verdict.PASS

    if harm is not None:
        set_latch(plan, plan.current, Rung.PRIOR_RELEASE, harm)
    elif held:
        return
    elif report.verdict is Verdict.PASS:
        plan.notices.append(Notice("StagePassed", f"Stage {stage.name} passed: {report.message}"))
        _advance(plan)
    elif plan.now >= deadline or (last and not proven and not has_looks_left(plan)):
        _end_inconclusive(plan, report)


def _assess(plan: Plan, stage: Stage, *, last: bool) -> tuple[StageReport, Cause | None]:
    gate, report = plan.spec.canary.gate, plan.progress.stages[-1]
    ours, others = (total(plan.progress.tallies, candidate=side) for side in (True, False))
    pairs = plan.world.pairs.get(plan.trial or "", ())
    report = report.replace(
        exposure=_percent(ours.speculated_tokens, ours.tokens + others.tokens),
        weight=_percent(ours.requests, ours.requests + others.requests),
        pairs=len(pairs),
    )
    harm = errors_between_revisions(
        (ours.errors, ours.requests), (others.errors, others.requests), gate
    )
    harm = take_readings(plan) or harm
    if size := due_look(gate, len(pairs), judged=report.look.pairs if report.look else 0):
        judgement = judge(pairs[:size], gate)
        report, harm = report.replace(look=judgement.look), harm or judgement.harm
    if harm is not None:
        return report.replace(verdict=Verdict.FAIL, message=harm.message), harm

    if not plan.seals[plan.current.name].speculates:
        verdict, message = _served_verdict(ours, gate)
    elif stage.exposure == 0:
        verdict, message = _shadow_verdict(ours, gate)
    else:
        verdict, message = _last_verdict(report, gate) if last else _early_verdict(report)

    if verdict is Verdict.PASS and (doubt := _doubt_about_errors(plan, ours, others)):
        verdict, message = Verdict.INSUFFICIENT, doubt
    if verdict is Verdict.PASS and (doubt := doubt_about_checks(plan)):
        verdict, message = Verdict.UNAVAILABLE, f"{message}; {doubt}"
    least = stage.least_seconds(last=last)
    if verdict is Verdict.PASS and plan.seconds_since(report.started_at) < least:
        verdict, message = Verdict.INSUFFICIENT, f"{message}; the stage lasts {least} s"
    return report.replace(verdict=verdict, message=message), None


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
        return look.verdict, f"{look.message}, on {look.pairs} pairs"
    coming = next((size for size in gate.looks if look is None or size > look.pairs), None)
    gathered = f"{report.pairs} of {coming} pairs of blocks" if coming else "no look is left"
    if look is None:
        return Verdict.INSUFFICIENT, gathered
    return look.verdict, f"{gathered}; at {look.pairs}, {look.message}"


def _advance(plan: Plan) -> None:
    stages, entered = plan.spec.canary.stages, plan.progress.stages
    # With no speculation and no other revision, there is nothing to compare it with.
    alone = plan.stable in (None, plan.current) and not plan.seals[plan.current.name].speculates
    if alone or len(entered) == len(stages):
        _promote(plan, "Gate")
        return
    stage, replay = stages[len(entered)], plan.spec.canary.replay
    report = StageReport(
        name=stage.name,
        intended_weight=stage.intended_weight,
        started_at=plan.now,
        message="waiting for traffic",
        replayed=(replay.workload or "built-in") if replay else None,
    )
    plan.progress = plan.progress.replace(stages=(*entered, report), tallies=())


def _promote(plan: Plan, by: Literal["Gate", "Hand"]) -> None:
    plan.amend(plan.current, promoted_by=by)
    plan.hand_over(plan.current)
    plan.progress = plan.progress.replace(tallies=())


def _end_inconclusive(plan: Plan, report: StageReport) -> None:
    message = f"stage {report.name} is inconclusive: {report.message}"
    if rung := _INCONCLUSIVE_RUNGS.get(plan.spec.canary.on_inconclusive):
        cause = Cause(trigger=Trigger.GATE, reason_code="Inconclusive", message=message)
        set_latch(plan, plan.current, rung, cause)
    else:
        advice = "it is inconclusive and on Hold: promote, retry or roll back by annotation"
        plan.obstacles.append(Obstacle("Inconclusive", advice, stalls=True))


def _percent(part: int, whole: int) -> float:
    return round(100 * part / whole, 2) if whole else 0
