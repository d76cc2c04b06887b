"""Requests that are not served, and triggers that keep firing, during a stage."""

import pytest

from specrelease_api.findings import Outcomes
from specrelease_api.ladder import Scope, Trigger
from specrelease_api.status import Phase
from tests.operator.stand_in import bundle

KINDS = {"refused": "RefusalRateAboveMargin", "abandoned": "HangUpRateAboveMargin"}


def count(cluster, candidate, serving, protocol=3):
    """Adds to each pod's meter. A list gives a side's pods counts of their own."""
    for revision, counts in (
        (cluster.revision, candidate),
        (cluster.plan.state.stable.name, serving),
    ):
        for index, pod in enumerate(cluster.pods_of(revision)):
            cluster.report(pod, protocol=3 if revision == cluster.revision else protocol)
            cluster.count(pod, **(counts[index] if isinstance(counts, list) else counts))
    return cluster.settle(2)


@pytest.mark.parametrize(("kind", "reason"), [*KINDS.items(), ("errors", "ErrorRateAboveMargin")])
def test_a_candidate_that_serves_less_of_its_share_is_rolled_back(canary, kind, reason):
    status = count(canary, {"requests": 1000, kind: 300}, {"requests": 1000})
    assert status.progress.stages[-1].outcomes.serving == Outcomes(served=1000)
    assert status.progress.stages[-1].outcomes.candidate.served == 700
    assert canary.settle().phase is Phase.ROLLED_BACK
    assert canary.events[0].reason_code == reason


@pytest.mark.parametrize("kind", KINDS)
def test_bad_requests_that_reach_both_sides_are_no_harm(canary, kind):
    count(canary, *[{"requests": 10_000, kind: 9000}] * 2)
    assert canary.measure(10, gain=0.5).phase is Phase.PROMOTED


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("good", "bad"), [(1000, 50), (1000, 5000), (100, 200), (0, 5000)])
def test_a_client_that_keeps_to_one_pod_neither_fails_nor_passes_it(canary, kind, good, bad):
    for _ in range(5):
        count(canary, {"requests": good + bad, kind: bad}, {"requests": 1000})
    status = canary.measure(10, gain=0.5)
    assert status.phase is Phase.CANARY and "keeps its connection" in status.message


@pytest.mark.parametrize("kind", KINDS)
def test_a_burst_holds_up_promotion_only_until_it_is_over(canary, kind):
    count(canary, {"requests": 5100, kind: 5000}, {"requests": 100})
    assert canary.measure(10, gain=0.5).phase is Phase.CANARY
    assert count(canary, {"requests": 100}, {"requests": 100}).phase is Phase.CANARY
    assert count(canary, {"requests": 500}, {"requests": 500}).phase is Phase.PROMOTED


@pytest.mark.parametrize(("second", "phase"), [(0, Phase.CANARY), (100, Phase.ROLLED_BACK)])
def test_a_rise_in_several_pods_is_harm_however_requests_are_dealt(cluster, second, phase):
    cluster.promote(bundle(1), replicas=4)
    cluster.apply(bundle(2))
    ours = [{"requests": 200, "refused": refused} for refused in (100, second)]
    count(cluster, ours, {"requests": 3000})
    assert cluster.settle().phase is phase


def test_a_flood_of_bad_requests_hides_no_errors(canary):
    flood = {"requests": 101_000, "refused": 100_000}
    count(canary, flood | {"errors": 300}, flood)
    assert canary.settle().phase is Phase.ROLLED_BACK


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("strays", "phase"), [(2, Phase.PROMOTED), (20, Phase.CANARY)])
def test_a_stray_request_or_two_hold_up_no_quiet_service(canary, kind, strays, phase):
    count(canary, {"requests": strays, kind: strays}, {})
    assert canary.measure(10, gain=0.5).phase is phase


@pytest.mark.parametrize("counted", [0, 1000])
def test_serving_pods_that_count_no_refusals_neither_fail_nor_block_a_candidate(canary, counted):
    ours = {"requests": 1000, "refused": 300, "abandoned": 200}
    count(canary, ours, {"requests": counted}, protocol=2)
    status = canary.measure(10, gain=0.5)
    assert status.phase is Phase.PROMOTED
    assert "too old to count them" in status.reports[-1].stage.message


def test_refused_requests_do_not_count_as_served(serving):
    serving.apply({"target": {"model": "org/other"}, "proposer": {"method": "none"}})
    serving.keep_pace()
    assert "10 of 100 requests" in count(serving, *[{"requests": 500, "refused": 490}] * 2).message


def trip(cluster, pod, trigger=Trigger.PERFORMANCE):
    cluster.disable_locally(pod, trigger, Scope.POD)
    cluster.deaf_pods.add(pod.name)  # So that it repeats the disable.
    cluster.settle(3)
    cluster.deaf_pods.clear()
    return cluster.settle()


def test_a_pod_that_keeps_tripping_fails_the_stage_even_if_it_restarts(canary):
    (pod,) = canary.pods_of(canary.revision)
    for boot in "ab":
        assert trip(canary, pod).phase is Phase.CANARY
        canary.report(pod, boot_id=boot)
    status = trip(canary, pod)
    assert status.phase is Phase.ROLLED_BACK and "3 times in this stage" in status.message


def test_one_spike_in_many_pods_and_the_serving_revisions_trips_are_no_harm(cluster):
    first = cluster.promote(bundle(1), replicas=8)
    cluster.apply(bundle(2))
    cluster.settle()
    for pod in cluster.pods_of(cluster.revision) + cluster.pods_of(first)[:1] * 3:
        trip(cluster, pod)
    assert cluster.measure(10, gain=0.5).phase is Phase.PROMOTED


def test_a_candidate_is_not_promoted_while_a_pod_of_it_is_suspended(canary):
    (pod,) = canary.pods_of(canary.revision)
    canary.report(pod, suspended_for="TpotAboveObjective")
    assert canary.measure(10, gain=0.5).phase is Phase.CANARY
    canary.report(pod, suspended_for=None)
    assert canary.settle().phase is Phase.PROMOTED
