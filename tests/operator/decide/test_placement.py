import pytest

from specrelease_api.ladder import Rung
from specrelease_api.status import Phase
from tests.operator.stand_in import ONE_STAGE, bundle


@pytest.mark.parametrize(
    ("replicas", "stage", "rollout", "stable", "candidate"),
    [
        (1, {"exposure": 5}, {}, 1, 1),
        (4, {"exposure": 25}, {}, 2, 2),
        (10, {"exposure": 5}, {}, 9, 1),
        (10, {"exposure": 5, "weight": 39}, {}, 7, 3),
        (4, {"exposure": 5}, {"maxSurge": 0}, 3, 1),
        (2, {"exposure": 60}, {}, 1, 1),
        (2, {"exposure": 60, "weight": 100}, {}, 0, 2),
    ],
)
def test_a_stage_gets_its_weight_in_whole_pods(
    cluster, replicas, stage, rollout, stable, candidate
):
    first = cluster.promote(bundle(1), replicas=replicas, rollout=rollout)
    cluster.apply(bundle(2), canary={"stages": [{"name": "only", **stage}]})
    assert cluster.replicas == {first: stable, cluster.revision: candidate}
    assert cluster.selected is None


@pytest.mark.parametrize(
    ("replicas", "surge", "unavailable", "most", "least"),
    [(1, "25%", "25%", 2, 1), (4, "25%", "25%", 5, 3), (4, 0, 1, 4, 3), (6, 2, 0, 8, 6)],
)
def test_pods_are_replaced_within_bounds_both_ways(
    cluster, replicas, surge, unavailable, most, least
):
    rollout = {"maxSurge": surge, "maxUnavailable": unavailable}
    first = cluster.promote(bundle(1), replicas=replicas, rollout=rollout)
    start = len(cluster.plans)
    second = cluster.promote(bundle(2))
    cluster.settle()
    assert cluster.replicas == {first: 0, second: replicas}
    cluster.annotate(rollback="true")
    assert cluster.settle().state is Rung.PRIOR_RELEASE
    assert cluster.replicas == {first: replicas, second: 0}
    for plan in cluster.plans[start:]:
        world = plan.state.world
        assert sum(plan.desired.placement.replicas.values()) <= most
        assert sum(p.serves for p in world.pods if world.selected in (None, p.revision)) >= least


@pytest.mark.parametrize("problem", ["CrashLoopBackOff", None])
def test_traffic_stays_on_working_pods_when_the_prior_release_cannot_start(serving, problem):
    serving.problem = problem
    serving.broken_revisions.add(serving.revision)
    second = serving.promote(bundle(2))
    status = serving.annotate(rollback="true")
    assert (status.state, status.stable.revision) == (Rung.UNLOADED, second)
    assert serving.condition("Ready").status == "True"
    assert (problem or "does not become ready") in serving.wait(601).message
    assert serving.condition("Stalled").status == "True"

    third = serving.promote(bundle(3))
    serving.annotate(promote=serving.status.attempt)
    assert serving.status.phase is Phase.PROMOTED
    assert {pod.revision for pod in serving.pods.values()} == {third}


def test_a_fix_rolls_out_over_a_serving_release_that_is_broken(serving):
    serving.broken_revisions.add(serving.revision)
    serving.pods.clear()
    serving.settle()
    assert serving.condition("Ready").status == serving.condition("Promoted").status == "False"
    serving.apply(bundle(2))
    assert serving.condition("Ready").status == "True"
    assert serving.measure(10, gain=0.5).phase is Phase.CANARY
    assert serving.annotate(promote=serving.status.attempt).phase is Phase.PROMOTED


def test_an_unpromoted_first_release_serves_until_its_successor_is_ready(cluster):
    cluster.apply(bundle(1))
    first = cluster.revision
    cluster.spec["bundle"] = bundle(2)
    cluster.broken_revisions.add(cluster.revision)
    cluster.settle()
    assert [pod.report.rung for pod in cluster.pods_of(first)] == [Rung.TARGET_ONLY]
    cluster.broken_revisions.clear()
    cluster.settle()
    assert not cluster.pods_of(first)


def test_zero_replicas_is_honoured(canary):
    canary.apply(replicas=0)
    assert canary.pods == {}
    assert canary.annotate(rollback="true").state is Rung.PRIOR_RELEASE


def test_a_canary_is_reconciling_although_its_pods_are_steady(canary):
    assert canary.status.phase is Phase.CANARY
    assert canary.status.holds("Reconciling") and not canary.status.are_pods_changing
    assert canary.condition("Promoted").status == "False"


def test_a_candidate_outside_any_stage_gets_no_traffic_when_the_stable_one_is_short(cluster):
    stable = cluster.promote(bundle(1), replicas=2)
    cluster.apply(bundle(2), canary=ONE_STAGE | {"paused": True})
    start = len(cluster.plans)
    del cluster.pods[cluster.pods_of(stable)[0].name]
    assert cluster.apply(replicas=4).phase is Phase.CERTIFYING
    assert {plan.desired.placement.selected for plan in cluster.plans[start:]} == {stable}


def test_editing_the_stages_gives_a_latched_candidate_no_more_pods(cluster):
    cluster.promote(bundle(1), replicas=4)
    cluster.apply(bundle(2))
    cluster.annotate(rollback="target-only")
    before = cluster.replicas
    cluster.apply(canary={"stages": [{"name": "full", "exposure": 60}]})
    assert cluster.replicas == before


def test_a_canary_with_a_large_share_waits_for_no_leftover_pod_for_ever(serving):
    serving.apply(bundle(2), replicas=3)
    serving.apply(bundle(3))
    serving.annotations["specrelease.io/promote"] = str(serving.status.attempt)
    serving.step()
    serving.spec["bundle"] = bundle(2)
    assert serving.settle(40).candidate.ready_pods == 1
