from dataclasses import replace

import pytest

from specrelease_api.control import Mode
from specrelease_api.findings import Verdict
from specrelease_api.status import Phase
from tests.api.samples import pace
from tests.operator.stand_in import ONE_STAGE, bundle


def run(cluster, candidate, serving):
    for pod in list(cluster.pods.values()):
        paces = candidate if pod.revision == cluster.revision else serving
        cluster.report(pod, meter=pod.report.meter.replace(paces=paces))
    return cluster.measure(10, gain=0.5)


def by_hand(cluster):
    return f"only the annotation specrelease.io/promote={cluster.status.attempt} promotes it"


@pytest.fixture
def changed(serving):
    serving.apply(bundle(1, target="org/other"))
    return serving


@pytest.mark.parametrize(
    "edit",
    [
        bundle(2),
        bundle(1, runtime={"maxBatch": 1}),
        bundle(1, runtime={"maxContext": 64}),
        bundle(1, runtime={"kvCacheTokens": 4096}),
        bundle(1, verifier={"auditPercent": 100}),
    ],
)
def test_any_edit_that_loses_62_percent_to_the_serving_revision_is_rolled_back(serving, edit):
    serving.apply(edit)
    assert run(serving, (pace(3, 57.5),), (pace(3, 150),)).phase is Phase.ROLLED_BACK
    assert serving.events[0].reason_code == "SlowerThanServing"


@pytest.mark.parametrize(
    ("candidate", "phase", "words"),
    [
        (pace(3, 46), Phase.PROMOTED, "beside the serving revision, end-to-end speed -8.0%"),
        (pace(3, 40), Phase.CANARY, "not surely above -20%"),
        (
            pace(3, 30),
            Phase.ROLLED_BACK,
            "end-to-end speed is below the serving revision's: -40.0%",
        ),
        (pace(3, 50, ttft=0.3), Phase.ROLLED_BACK, "first token is above the serving revision's"),
        (pace(3, 50, count=4), Phase.CANARY, "4 of 10 samples"),
        (pace(3, 50, ttft=0.155), Phase.CANARY, "may be above +50%"),
        (pace(9, 50), Phase.PROMOTED, "end-to-end speed +100.0%"),
        (pace(0, 110), Phase.PROMOTED, "end-to-end speed +55.6%"),
        (pace(0, 60), Phase.CANARY, "their pods' loads differ"),
        (pace(9, 20, ttft=5), Phase.CANARY, "their pods' loads differ"),
        (pace(0, 30), Phase.ROLLED_BACK, "end-to-end speed is below"),
        (pace(9, 8), Phase.ROLLED_BACK, "end-to-end speed is below"),
        (pace(0, 110, ttft=0.3), Phase.ROLLED_BACK, "first token is above"),
        (pace(3, 30, ttft=0.3), Phase.ROLLED_BACK, "%); time to first token is above"),
    ],
)
def test_a_candidate_must_do_no_harm_at_the_serving_revisions_load(
    changed, candidate, phase, words
):
    assert all(directive.grant.timed for directive in changed.plan.desired.directives.values())
    status = run(changed, (candidate,), (pace(3, 50),))
    assert status.phase is phase
    assert words in status.progress.stages[-1].message


def test_a_candidate_that_gets_the_heavier_load_is_not_blamed_for_it(changed):
    candidate = (pace(0, 90, count=6), pace(12, 20, count=200))
    status = run(changed, candidate, (pace(0, 90, count=200), pace(12, 20, count=6)))
    assert status.reports[-1].stage.comparison.goodput.estimate == pytest.approx(0)


def test_a_slower_target_can_be_accepted(changed):
    changed.apply(canary=ONE_STAGE | {"gate": {"maxSlowdownPercent": 60}})
    assert run(changed, (pace(3, 30),), (pace(3, 50),)).phase is Phase.PROMOTED


@pytest.mark.parametrize(("is_old", "phase"), [(False, Phase.ROLLED_BACK), (True, Phase.PROMOTED)])
def test_waiting_counts_unless_the_serving_pods_cannot_measure_it(changed, is_old, phase):
    theirs = (pace(3, 50), pace(3, 45, with_waiting=True))[: 1 if is_old else 2]
    assert run(changed, (pace(3, 50), pace(3, 25, with_waiting=True)), theirs).phase is phase


@pytest.mark.parametrize(("batch", "phase"), [(3, Phase.ROLLED_BACK), (9, Phase.CANARY)])
def test_a_growing_queue_is_harm_where_the_serving_revision_runs_larger_batches(
    changed, batch, phase
):
    ours = pace(batch, 60, ttft=20), pace(18, 4, ttft=20, with_waiting=True)
    assert run(changed, ours, (pace(9, 40), pace(9, 38, with_waiting=True))).phase is phase


def test_a_first_release_has_nothing_to_be_compared_with(serving):
    assert serving.status.phase is Phase.PROMOTED
    assert serving.status.reports[-1].stage.comparison is None


@pytest.mark.parametrize("fault", ["untimed", "failing"])
def test_only_a_person_replaces_a_serving_revision_that_cannot_be_measured(changed, fault):
    if fault == "failing":
        changed.count(changed.pods_of(changed.status.stable.revision)[0], requests=200, errors=190)
    status = run(changed, (pace(3, 50),), None if fault == "untimed" else ())
    assert (status.phase, status.progress.stages[-1].verdict) == (Phase.CANARY, "Unavailable")
    assert "not compared with the serving revision" in status.message
    assert by_hand(changed) in status.message
    assert changed.annotate(promote=status.attempt).phase is Phase.PROMOTED


def test_on_replayed_traffic_both_revisions_replay_even_if_the_serving_one_is_held(changed):
    changed.apply(canary=ONE_STAGE | {"replay": {}})
    assert [bool(d.grant.replay) for d in changed.plan.desired.directives.values()] == [True, True]
    changed.apply(maxState="TARGET_ONLY")
    (serving,) = changed.pods_of(changed.status.stable.revision)
    grant = changed.plan.desired.directives[serving.name].grant
    assert (grant.mode, bool(grant.replay)) == (Mode.OFF, True)


def test_scaling_to_zero_and_back_does_not_skip_the_comparison(changed):
    run(changed, (pace(3, 40),), (pace(3, 50),))
    assert changed.apply(replicas=0).phase is Phase.CANARY
    assert changed.apply(replicas=1).phase is Phase.CANARY


def test_a_serving_pod_that_is_replaced_does_not_skip_the_comparison(changed):
    run(changed, (pace(3, 40),), (pace(3, 50),))
    (pod,) = changed.pods_of(changed.status.stable.revision)
    changed.pods[pod.name] = replace(pod, stopping=True)
    assert changed.settle().phase is Phase.CANARY


@pytest.mark.parametrize(
    ("problem", "at_first"),
    [
        ("CrashLoopBackOff", "Unavailable"),
        ("Unschedulable", "Insufficient"),
        (None, "Insufficient"),
    ],
)
def test_a_serving_revision_that_does_not_come_back_is_no_proof(changed, problem, at_first):
    run(changed, (pace(3, 40),), (pace(3, 50),))
    changed.broken_revisions, changed.problem = {changed.status.stable.revision}, problem
    del changed.pods[changed.pods_of(changed.status.stable.revision)[0].name]
    assert changed.settle().progress.stages[-1].verdict == at_first
    status = changed.wait(600)
    assert (status.phase, status.progress.stages[-1].verdict) == (Phase.CANARY, "Unavailable")


@pytest.mark.parametrize("replicas", [1, 2, 10])
@pytest.mark.parametrize("exposure", [50, 100])
def test_an_unset_weight_leaves_a_serving_pod_to_compare_with(changed, replicas, exposure):
    changed.apply(replicas=replicas, canary={"stages": [{"name": "full", "exposure": exposure}]})
    assert changed.settle().stable.ready_pods == 1
    assert changed.measure(10, gain=0.5).reports[-1].stage.comparison.verdict is Verdict.PASS


ALL = {"name": "all", "exposure": 50, "weight": 100}


@pytest.mark.parametrize("before", [[], [{"name": "shadow", "exposure": 0}]])
def test_a_weight_of_100_with_no_earlier_comparison_is_no_proof(changed, before):
    changed.apply(canary={"stages": [*before, ALL]})
    changed.count(changed.pods_of(changed.revision)[0], shadow_proposals=200)
    changed.settle()
    status = changed.measure(10, gain=0.5)
    assert (status.phase, status.stage) == (Phase.CANARY, "all")
    assert "a weight of 100" in status.message and by_hand(changed) in status.message


def test_the_stage_before_a_weight_of_100_waits_for_the_comparison_and_hands_it_on(changed):
    changed.apply(canary={"stages": [{"name": "half", "exposure": 25, "durationSeconds": 0}, ALL]})
    assert run(changed, (pace(3, 50, count=4),), (pace(3, 50),)).stage == "half"
    assert run(changed, (pace(3, 50),), (pace(3, 50),)).stage == "all"
    assert changed.status.stable.pods == 0
    assert changed.measure(10, gain=0.5).phase is Phase.PROMOTED
