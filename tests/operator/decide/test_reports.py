import pytest

from specrelease_api.findings import StageOutcome
from specrelease_api.status import Phase
from specrelease_operator.decide.summarise.reports import MOST_REPORTS
from tests.operator.stand_in import ONE_STAGE, bundle

TWO_STAGES = {
    "stages": [{"name": "a", "exposure": 5, "durationSeconds": 0}, {"name": "b", "exposure": 25}]
}


def test_a_retry_leaves_the_reports_of_the_failed_attempt_as_they_were(serving):
    serving.apply(bundle(2), canary=TWO_STAGES)
    serving.measure(1, gain=0)
    failed = serving.measure(10, gain=-0.3)
    assert [(r.attempt, r.stage.name, r.outcome) for r in failed.reports] == [
        (1, "full", StageOutcome.PASSED),
        (2, "a", StageOutcome.PASSED),
        (2, "b", StageOutcome.FAILED),
    ]
    assert failed.reports[-1].release_id == failed.release_id
    assert failed.reports[-1].stage.look.gain.upper < 0
    assert serving.annotate(retry=2).reports == failed.reports
    assert serving.measure(1, gain=0).reports[:-1] == failed.reports


@pytest.mark.parametrize(
    ("end", "outcome"),
    [
        (lambda cluster: cluster.annotate(promote=2), StageOutcome.PROMOTED_BY_HAND),
        (lambda cluster: cluster.annotate(rollback="true"), StageOutcome.DISABLED),
        (lambda cluster: cluster.apply(bundle(3)), StageOutcome.SUPERSEDED),
        (lambda cluster: cluster.wait(7 * 3600), StageOutcome.INCONCLUSIVE),
    ],
)
def test_a_stage_that_is_cut_short_keeps_its_evidence_and_says_how_it_ended(canary, end, outcome):
    canary.apply(canary=ONE_STAGE | {"onInconclusive": "Rollback"})
    before = canary.measure(12, gain=0)
    report = end(canary).reports[-1]
    assert (report.outcome, report.stage.pairs) == (outcome, 12)
    assert report.release_id == before.release_id


def test_only_the_latest_reports_are_kept(canary):
    (first,) = canary.status.reports
    old = tuple(first.replace(attempt=-age) for age in range(MOST_REPORTS, 0, -1))
    canary.status = canary.status.replace(reports=old)
    *kept, new = canary.annotate(retry=2).reports
    assert (tuple(kept), new.attempt) == (old[1:], 2)


@pytest.mark.parametrize("at_once", [True, False])
def test_a_manual_promote_never_overrides_a_correctness_failure(canary, at_once):
    canary.disable_locally(canary.pods_of(canary.revision)[0])
    if not at_once:
        canary.settle()
    assert canary.annotate(promote=canary.status.attempt).phase is Phase.ROLLED_BACK
    assert canary.status.reports[-1].outcome is StageOutcome.DISABLED


def test_status_forecasts_from_the_budget_and_then_from_the_pace_seen(canary):
    assert "to go" not in canary.status.message, "an idle service has no pace"
    canary.count(canary.pods_of(canary.revision)[0], tokens=100)
    assert canary.settle().message.endswith("0 of 10 pairs of blocks; about 3 min to go")
    canary.wait(570)
    assert canary.measure(5, gain=0.5).progress.stages[-1].remaining_seconds == 600


def test_a_gain_near_the_margin_is_forecast_to_take_more_looks(canary):
    canary.wait(570)
    status = canary.measure(10, gain=0.06)
    assert status.progress.stages[-1].remaining_seconds == 50 * 60


def test_the_forecast_includes_the_stages_to_come(serving):
    serving.apply(bundle(2), canary={})
    serving.count(serving.pods_of(serving.revision)[0], shadow_proposals=100)
    assert "to go in this stage, and at least 8 min after it" in serving.settle().message
