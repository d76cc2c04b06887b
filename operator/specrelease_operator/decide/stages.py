"""The stages of an attempt: measure, judge, and then advance, wait or abort."""

from datetime import timedelta
from typing import Literal

from specrelease_api.blocks import MOST_PAIRS
from specrelease_api.canary import OnInconclusive, Stage
from specrelease_api.findings import StageReport, Verdict
from specrelease_api.ladder import Rung
from specrelease_api.reasons import OperatorReason
from specrelease_evidence import peak
from specrelease_operator.decide.assessment import assess
from specrelease_operator.decide.certification import passing_receipts
from specrelease_operator.decide.exposure import count_traffic, grant_allowances
from specrelease_operator.decide.forecast import stage_seconds
from specrelease_operator.decide.latches import set_latch
from specrelease_operator.decide.plan import Notice, Obstacle, Plan

_INCONCLUSIVE_RUNGS = {
    OnInconclusive.TARGET_ONLY: Rung.TARGET_ONLY,
    OnInconclusive.ROLLBACK: Rung.PRIOR_RELEASE,
}


def run_stage(plan: Plan) -> None:
    if plan.progress.inconclusive and not plan.latch_of(plan.current):
        _ask_for_a_person(plan)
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


def awaited_concurrency(plan: Plan) -> float | None:
    """With the gain proven and no look left, pairs are still needed from this load up."""
    report, gate = plan.progress.stages[-1], plan.spec.canary.gate
    if has_looks_left(plan) or not report.is_proven or report.peak is None:
        return None
    wanted = peak.wants_pairs(report.peak, gate) and report.pairs < MOST_PAIRS
    return peak.NEAR * (report.peak.concurrency or 0) if wanted else None


def hold_on(plan: Plan) -> str | None:
    """The setting that keeps the canary where it is, if any does."""
    if plan.spec.max_state is not Rung.ENABLED and plan.seals[plan.current.name].speculates:
        return f"spec.maxState is {plan.spec.max_state}"
    if (stable := plan.stable) is not None and not plan.is_sealed(stable):
        return "the serving revision's seal is lost"
    return "spec.canary.paused is set" if plan.spec.canary.paused else None


def _run(plan: Plan) -> None:
    stages = plan.spec.canary.stages
    stage = stages[len(plan.progress.stages) - 1]
    count_traffic(plan)
    grant_allowances(plan, stage.exposure)
    last = stage is stages[-1]
    report, harm = assess(plan, stage, last=last)

    _report_unreachable_load(plan)
    held = hold_on(plan)
    allowed = timedelta(seconds=stage.least_seconds(last=last) + stage.deadline_seconds)
    deadline = report.deadline or plan.now + allowed
    remaining = None if held or harm else stage_seconds(plan, stage, report, last=last)
    report = report.replace(deadline=None if held else deadline, remaining_seconds=remaining)
    plan.progress = plan.progress.replace(stages=(*plan.progress.stages[:-1], report))

    if harm is not None:
        set_latch(plan, plan.current, Rung.PRIOR_RELEASE, harm)
    elif held:
        return
    elif report.verdict is Verdict.PASS:
        plan.notices.append(Notice("StagePassed", f"Stage {stage.name} passed: {report.message}"))
        _advance(plan)
    elif plan.now >= deadline or (last and _is_out_of_evidence(plan, report)):
        _end_inconclusive(plan, report)


def _report_unreachable_load(plan: Plan) -> None:
    """A closed loop's mean stays below its size, since a request prefills before it decodes."""
    replay, least = plan.spec.canary.replay, plan.spec.canary.gate.min_concurrency or 0
    if replay and replay.concurrency <= least and plan.seals[plan.current.name].speculates:
        message = "the last stage can run no pair until replay.concurrency is above "
        plan.obstacles.append(Obstacle("LoadUnreachable", message + "gate.minConcurrency", True))


def _is_out_of_evidence(plan: Plan, report: StageReport) -> bool:
    if has_looks_left(plan) or awaited_concurrency(plan):
        return False
    return not report.is_proven or (report.peak is not None and not peak.assurance(report.peak))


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
        set_latch(plan, plan.current, rung, OperatorReason.INCONCLUSIVE.cause(message))
        return
    if plan.stable is not None and not plan.is_stable(plan.current):
        plan.progress = plan.progress.replace(inconclusive=True)
    _ask_for_a_person(plan)


def _ask_for_a_person(plan: Plan) -> None:
    where = ", out of the traffic" if plan.progress.inconclusive else ""
    advice = f"it is inconclusive and on Hold{where}: promote, retry or roll back by annotation"
    plan.obstacles.append(Obstacle("Inconclusive", advice, stalls=True))
