"""Keeps each stage's report as it stood when the stage ended, beyond the end of its attempt."""

from specrelease_api.findings import KeptReport, StageOutcome, StageReport, Verdict
from specrelease_api.reasons import OperatorReason
from specrelease_api.status import AttemptProgress
from specrelease_operator.decide.state import State

MOST_REPORTS = 20


def kept_reports(state: State) -> tuple[KeptReport, ...]:
    before = state.before
    ended = []
    if before.progress and before.attempt and before.attempt != state.attempt:
        ended += _ended(state, before.attempt, before.progress, before.progress.stages)
    stages = state.progress.stages
    ended += _ended(state, state.attempt, state.progress, stages[:-1] if state.on_trial else stages)
    known = {(report.attempt, report.stage.name) for report in before.reports}
    new = (report for report in ended if (report.attempt, report.stage.name) not in known)
    return (*before.reports, *new)[-MOST_REPORTS:]


def _ended(
    state: State, attempt: int, progress: AttemptProgress, stages: tuple[StageReport, ...]
) -> list[KeptReport]:
    revisions = (*state.before.revisions, *state.revisions.values())
    release_id = next((r.release_id for r in revisions if r.name == progress.revision), None)
    return [
        KeptReport(
            attempt=attempt,
            revision=progress.revision,
            release_id=release_id,
            ended_at=state.now,
            outcome=_outcome(state, attempt, progress, stage),
            stage=stage.replace(remaining_seconds=None),
        )
        for stage in stages
    ]


def _outcome(
    state: State, attempt: int, progress: AttemptProgress, stage: StageReport
) -> StageOutcome:
    if stage.verdict is Verdict.FAIL:
        return StageOutcome.FAILED
    if stage is not progress.stages[-1]:
        return StageOutcome.PASSED
    if attempt != state.attempt:
        return StageOutcome.SUPERSEDED
    if promoted_by := state.current.promoted_by:
        return StageOutcome.PROMOTED_BY_HAND if promoted_by == "Hand" else StageOutcome.PASSED
    latch = state.latch_of(state.current)
    inconclusive = latch is not None and latch.cause.reason_code == OperatorReason.INCONCLUSIVE
    inconclusive |= bool(progress.inconclusive)
    return StageOutcome.INCONCLUSIVE if inconclusive else StageOutcome.DISABLED
