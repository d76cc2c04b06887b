"""The stages of an attempt: measure, judge, and then advance, wait or abort."""

from datetime import timedelta
from typing import Literal

from specrelease_api.blocks import MOST_PAIRS
from specrelease_api.canary import OnInconclusive, Stage
from specrelease_api.findings import StageReport, Verdict
from specrelease_api.holds import PROMOTION, HoldType, step_in_words
from specrelease_api.ladder import Rung
from specrelease_api.reasons import OperatorReason
from specrelease_evidence import peak
from specrelease_evidence.gate import NEAR_PEAK
from specrelease_operator.decide.judge.approvals import ask_approval, review_approval
from specrelease_operator.decide.judge.assessment import assess
from specrelease_operator.decide.judge.checks import judge_readings
from specrelease_operator.decide.judge.exposure import count_traffic, grant_allowances
from specrelease_operator.decide.judge.forecast import stage_seconds
from specrelease_operator.decide.judge.latches import set_latch
from specrelease_operator.decide.judge.outcomes import note_rise
from specrelease_operator.decide.judge.revisions import hand_over
from specrelease_operator.decide.receipts import passing_receipts
from specrelease_operator.decide.state import State

_INCONCLUSIVE_RUNGS = {
    OnInconclusive.TARGET_ONLY: Rung.TARGET_ONLY,
    OnInconclusive.ROLLBACK: Rung.PRIOR_RELEASE,
}


def run_stage(state: State) -> State:
    state = review_approval(state)
    if not state.on_trial or not passing_receipts(state, state.current):
        return state
    if state.progress.skip_stages and not state.hold(HoldType.FREEZE):
        state = _promote(state, "Hand")
        if not state.on_trial:
            return state
    if stage := current_stage(state):
        return _run(state, stage)
    return state if hold_on(state) else _advance(state)


def note_lack_of_room(state: State) -> State:
    """From then on, serving pods make way for this attempt's."""
    is_full = state.on_trial and state.world.lacks_room(state.current.name)
    return state.with_progress(cluster_is_full=True) if is_full else state


def is_stage_running(state: State) -> bool:
    return state.trial is not None and bool(passing_receipts(state, state.current))


def is_inconclusive(state: State) -> bool:
    """Whether the current stage has run out of time or of evidence, and not passed."""
    report = state.progress.stages[-1]
    if report.deadline is None or report.verdict is Verdict.PASS:
        return False
    is_last = current_stage(state) is state.spec.canary.stages[-1]
    return state.now >= report.deadline or (is_last and _is_out_of_evidence(state, report))


def current_stage(state: State) -> Stage | None:
    return state.spec.canary.stages[len(state.progress.stages) - 1] if state.trial else None


def has_looks_left(state: State) -> bool:
    """Past its last look a stage could no longer see harm, so it stops speculating."""
    look = state.progress.stages[-1].look
    return look is None or look.pairs < state.spec.canary.gate.looks[-1]


def awaited_concurrency(state: State) -> float | None:
    """The load from which pairs are still needed: for the day's gain, or else for the peak."""
    report, gate = state.progress.stages[-1], state.spec.canary.gate
    if has_looks_left(state):
        return report.look.awaited if report.look else None
    if not report.is_proven or report.peak is None:
        return None
    wanted = peak.wants_pairs(report.peak, gate) and report.pairs < MOST_PAIRS
    return NEAR_PEAK * (report.peak.concurrency or 0) if wanted else None


def hold_on(state: State) -> str | None:
    """What keeps the canary where it is, if anything does."""
    if state.stop and state.bundle.speculates:
        return str(state.stop)
    if (stable := state.stable) is not None and not state.is_sealed(stable):
        return "the serving revision's seal is lost"
    if hold := state.hold(HoldType.FREEZE, HoldType.PAUSE):
        return str(hold)
    step = state.progress.awaits_approval
    return f"{step_in_words(step)} waits for approval" if step else None


def _run(state: State, stage: Stage) -> State:
    state = note_rise(grant_allowances(count_traffic(state), stage.exposure))
    state, failed_check = judge_readings(state)
    last = stage is state.spec.canary.stages[-1]
    report, harm = assess(state, stage, failed_check, last=last)

    held = hold_on(state)
    allowed = timedelta(seconds=stage.least_seconds(last=last) + stage.deadline_seconds)
    deadline = report.deadline or state.now + allowed
    remaining = None if held or harm else stage_seconds(state, stage, report, last=last)
    report = report.replace(deadline=None if held else deadline, remaining_seconds=remaining)
    state = state.with_progress(stages=(*state.progress.stages[:-1], report))

    if harm is not None:
        return set_latch(state, state.current, Rung.PRIOR_RELEASE, harm)
    if report.verdict is Verdict.PASS and not held:
        message = f"Stage {stage.name} passed: {report.message}"
        return _advance(state.with_notice("StagePassed", message))
    return _end_inconclusive(state, report) if is_inconclusive(state) else state


def _is_out_of_evidence(state: State, report: StageReport) -> bool:
    if has_looks_left(state) or awaited_concurrency(state):
        return False
    return not report.is_proven or (report.peak is not None and not peak.assurance(report.peak))


def _advance(state: State) -> State:
    stages, entered = state.spec.canary.stages, state.progress.stages
    # With no speculation and no other revision, there is nothing to compare it with.
    alone = state.stable in (None, state.current) and not state.bundle.speculates
    if alone or len(entered) == len(stages):
        return _promote(state, "Gate")
    stage, replay = stages[len(entered)], state.spec.canary.replay
    if (state := ask_approval(state, stage.name)).progress.awaits_approval:
        return state
    report = StageReport(
        name=stage.name,
        intended_weight=stage.intended_weight,
        started_at=state.now,
        message="waiting for traffic",
        replayed=(replay.workload or "built-in") if replay else None,
    )
    return state.with_progress(stages=(*entered, report)).with_ledger(tallies=(), last_rise=None)


def _promote(state: State, by: Literal["Gate", "Hand"]) -> State:
    if (state := ask_approval(state, PROMOTION)).progress.awaits_approval:
        return state
    state = state.with_revision(state.current, promoted_by=by)
    return hand_over(state, state.current).with_ledger(tallies=(), last_rise=None)


def _end_inconclusive(state: State, report: StageReport) -> State:
    message = f"stage {report.name} is inconclusive: {report.message}"
    if rung := _INCONCLUSIVE_RUNGS.get(state.spec.canary.on_inconclusive):
        return set_latch(state, state.current, rung, OperatorReason.INCONCLUSIVE.cause(message))
    can_leave = state.stable is not None and not state.is_stable(state.current)
    return state.with_progress(inconclusive=True) if can_leave else state
