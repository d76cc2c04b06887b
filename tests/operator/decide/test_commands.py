"""What a command addresses, and when it says that it changes nothing."""

import pytest

from specrelease_api.ladder import Rung
from specrelease_api.names import PROMOTE, ROLLBACK
from specrelease_api.status import Phase
from tests.operator.stand_in import ONE_STAGE, bundle


def latched(cluster):
    return [latch.revision for latch in cluster.status.latches]


@pytest.mark.parametrize("promoted", [False, True])
@pytest.mark.parametrize("follows_edit", [False, True])
def test_a_rollback_that_comes_with_a_revert_latches_what_was_running(
    canary, promoted, follows_edit
):
    if promoted:
        canary.measure(10, gain=0.5)
    bad, canary.rollback_follows_edit = canary.revision, follows_edit
    canary.annotations[ROLLBACK] = "true"
    status = canary.apply(bundle(1))
    assert (latched(canary), status.phase, status.state) == ([bad], Phase.PROMOTED, Rung.ENABLED)


def test_a_rollback_just_after_a_revert_latches_what_still_serves(serving):
    good, bad = serving.revision, serving.promote(bundle(2))
    serving.broken_revisions.add(good)
    serving.apply(bundle(1))
    assert serving.annotate(rollback="true").commands[-1].accepted
    assert not serving.annotate(rollback="true").commands[-1].accepted
    assert latched(serving) == [bad]


def test_a_rollback_that_comes_with_a_fix_spares_the_fix(canary):
    bad, canary.rollback_follows_edit = canary.revision, False
    canary.annotations[ROLLBACK] = "true"
    assert (canary.apply(bundle(3)).phase, latched(canary)) == (Phase.CANARY, [bad])


def test_a_rollback_never_goes_forward(cluster):
    first, *_ = (cluster.promote(bundle(depth)) for depth in (1, 2, 3))
    cluster.annotate(rollback="true")
    cluster.apply(bundle(1))
    status = cluster.annotate(rollback="true")
    assert (status.stable.revision, status.state) == (first, Rung.UNLOADED)
    assert cluster.apply(bundle(2)).phase is Phase.PROMOTED, "a person may go there"


@pytest.mark.parametrize("fixture", ["serving", "canary"])
def test_a_second_rollback_with_nowhere_to_go_is_refused(request, fixture):
    cluster = request.getfixturevalue(fixture)
    assert cluster.annotate(rollback="true").commands[-1].accepted
    answer = cluster.annotate(rollback="true").commands[-1]
    assert not answer.accepted and "nothing changes" in answer.message


def test_a_retry_does_not_restart_a_healthy_canary_in_place_of_the_latched_revision(serving):
    stable = serving.annotate(rollback="target-only").stable.revision
    attempt = serving.apply(bundle(2)).attempt
    status = serving.annotate(retry=attempt)
    assert (status.attempt, status.commands[-1].accepted) == (attempt, False)
    assert f"forget={stable}" in status.commands[-1].message
    assert serving.annotate(forget=stable).stable.state is Rung.ENABLED


def test_a_retry_seals_again_what_no_pod_could_start(cluster):
    cluster.spec["bundle"] = bundle()
    cluster.broken_revisions.add(cluster.revision)
    before = cluster.apply()
    cluster.image = "runtime:2"
    cluster.annotations["specrelease.io/retry"] = str(before.attempt)
    cluster.step()
    cluster.broken_revisions.clear()
    status = cluster.settle(30)
    assert status.phase is Phase.CANARY and status.release_id != before.release_id


def test_a_retry_keeps_the_seal_of_what_has_run(canary):
    before, canary.image = canary.status, "runtime:2"
    assert canary.annotate(retry=before.attempt).release_id == before.release_id


@pytest.mark.parametrize("how", ["rollback", "hold"])
def test_a_candidate_that_is_latched_or_cannot_be_judged_leaves_the_traffic(serving, how):
    stable = serving.revision
    serving.apply(bundle(2, "org/other"), replicas=4)
    assert serving.selected is None and serving.pods_of(serving.revision)
    status = serving.annotate(rollback="target-only") if how == "rollback" else serving.wait(7e5)
    assert (serving.selected, status.stable.ready_pods, status.candidate.pods) == (stable, 4, 0)
    assert serving.annotate(retry=status.attempt).candidate.ready_pods == 2


def test_a_candidate_on_hold_can_still_be_promoted_by_hand(canary):
    status = canary.wait(7e5)
    assert status.reports[-1].outcome == "Inconclusive"
    assert canary.annotate(promote=status.attempt).state is Rung.ENABLED
    assert canary.condition("Promoted").status == "True"


def test_a_promotion_that_comes_with_its_bundle_is_refused(serving):
    serving.annotations[PROMOTE] = str(serving.status.attempt + 1)
    status = serving.apply(bundle(2))
    assert (status.phase, status.commands[-1].accepted) == (Phase.CANARY, False)


def test_a_pause_holds_a_move_to_a_retained_revision_but_not_a_return_to_the_serving_one(serving):
    second = serving.promote(bundle(2))
    status = serving.apply(bundle(1), canary=ONE_STAGE | {"paused": True})
    assert (status.stable.revision, status.candidate.pods) == (second, 0)
    assert serving.apply(bundle(2)).phase is Phase.PROMOTED
    serving.apply(bundle(1))
    assert serving.apply(canary=ONE_STAGE).stable.revision == serving.revision


@pytest.mark.parametrize(("replicas", "unavailable", "least"), [(8, "25%", 6), (2, 0, 2)])
def test_pods_that_cannot_be_reached_are_replaced_within_max_unavailable(
    serving, replicas, unavailable, least
):
    serving.apply(replicas=replicas, rollout={"maxUnavailable": unavailable})
    for pod in serving.pods_of(serving.revision):
        serving.silence(pod)
    deaf = set(serving.pods)
    serving.annotate(rollback="target-only")
    since = len(serving.plans)
    serving.wait(61)
    serving.settle(30)
    assert all(serving.pods[name].stopping for name in deaf)
    worlds = [plan.state.world for plan in serving.plans[since:]]
    assert min(sum(pod.serves for pod in world.pods) for world in worlds) == least
    assert serving.replicas[serving.revision] == replicas


@pytest.mark.parametrize("how", ["rollback", "hold"])
def test_once_the_candidate_has_left_a_rung_addresses_the_serving_revision(canary, how):
    canary.annotate(rollback="target-only") if how == "rollback" else canary.wait(7e5)
    assert canary.annotate(rollback="target-only").stable.state is Rung.TARGET_ONLY
