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


@pytest.fixture(params=["target", "image"])
def changed(serving, request):
    serving.image = "runtime:2" if request.param == "image" else serving.image
    serving.apply(bundle(2, target="org/other" if request.param == "target" else "org/target"))
    return serving


@pytest.mark.parametrize(
    ("candidate", "phase", "words"),
    [
        (pace(3, 46), Phase.PROMOTED, "beside the serving revision, goodput -8.0%"),
        (pace(3, 40), Phase.CANARY, "not surely above -20%"),
        (pace(3, 30), Phase.ROLLED_BACK, "goodput is below the serving revision's: -40.0%"),
        (pace(3, 50, ttft=0.3), Phase.ROLLED_BACK, "first token is above the serving revision's"),
        (pace(3, 50, count=4), Phase.CANARY, "4 of 10 samples"),
        (pace(9, 90), Phase.CANARY, "0 of 10 samples at a load that both have run at"),
    ],
)
def test_a_new_target_or_image_must_do_no_harm(changed, candidate, phase, words):
    assert all(directive.grant.timed for directive in changed.plan.directives.values())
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


def test_a_change_of_speculation_alone_is_not_compared(canary):
    assert not any(directive.grant.timed for directive in canary.plan.directives.values())
    assert canary.measure(10, gain=0.5).reports[-1].stage.comparison is None


@pytest.mark.parametrize("fault", ["old", "failing"])
def test_a_serving_revision_that_cannot_be_measured_does_not_keep_its_fix_out(changed, fault):
    if fault == "failing":
        changed.count(changed.pods_of(changed.status.stable.revision)[0], requests=200, errors=190)
    status = run(changed, (pace(3, 50),), None if fault == "old" else ())
    assert status.phase is Phase.PROMOTED
    assert status.reports[-1].stage.comparison.verdict is Verdict.UNAVAILABLE
    assert "not compared with the serving revision" in status.reports[-1].stage.message


def test_on_replayed_traffic_both_revisions_replay_even_if_the_serving_one_is_held(changed):
    changed.apply(canary=ONE_STAGE | {"replay": {}})
    assert [bool(d.grant.replay) for d in changed.plan.directives.values()] == [True, True]
    changed.apply(maxState="TARGET_ONLY")
    (serving,) = changed.pods_of(changed.status.stable.revision)
    grant = changed.plan.directives[serving.name].grant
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
    [("CrashLoopBackOff", Phase.PROMOTED), ("Unschedulable", Phase.CANARY), (None, Phase.CANARY)],
)
def test_a_serving_revision_that_does_not_come_back_keeps_no_fix_out(changed, problem, at_first):
    run(changed, (pace(3, 40),), (pace(3, 50),))
    changed.broken_revisions, changed.problem = {changed.status.stable.revision}, problem
    del changed.pods[changed.pods_of(changed.status.stable.revision)[0].name]
    assert changed.settle().phase is at_first
    assert changed.wait(600).phase is Phase.PROMOTED


def test_a_stage_that_leaves_the_serving_revision_no_pod_is_not_compared(changed):
    changed.apply(canary={"stages": [{"name": "full", "exposure": 50}]})
    assert changed.measure(10, gain=0.5).phase is Phase.PROMOTED
