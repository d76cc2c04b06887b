"""A latch outlives the release, and a release takes back what it finds."""

from dataclasses import replace

import pytest

from specrelease_api.ladder import Rung
from specrelease_api.names import ROLLBACK
from specrelease_api.status import Phase, ReleaseStatus
from tests.operator.stand_in import bundle


def exposure_of(cluster, revision, since):
    plans = cluster.plans[since:]
    pods = {pod.name for plan in plans for pod in plan.state.world.pods_of(revision)}
    rungs = {
        it.rung for plan in plans for pod, it in plan.desired.directives.items() if pod in pods
    }
    return Rung.ENABLED in rungs, any(
        plan.desired.placement.replicas.get(revision) for plan in plans
    )


@pytest.mark.parametrize("image", ["runtime:1", "runtime:2"])
@pytest.mark.parametrize("template", [{}, {"spec": {"nodeSelector": {"a": "b"}}}])
def test_a_rolled_back_bundle_neither_speculates_nor_serves_once_the_release_is_made_again(
    canary, image, template
):
    canary.measure(10, gain=-0.3)
    canary.recreate(surviving=False)
    canary.image, since = image, len(canary.plans)
    status = canary.apply(template=template)
    assert exposure_of(canary, canary.revision, since) == (False, False)
    assert (status.phase, canary.condition("Stalled").reason) == (Phase.DISABLED, "NoPriorRelease")
    assert canary.annotate(retry=status.attempt).phase is Phase.CANARY
    assert not canary.latches


def test_a_rollback_before_sealing_outlives_the_release_too(serving):
    serving.spec["bundle"], serving.annotations[ROLLBACK] = bundle(2), "target-only"
    serving.step()
    serving.recreate(surviving=False)
    assert serving.settle().phase is Phase.DISABLED


@pytest.mark.parametrize("promoted", [False, True])
def test_made_again_a_bundle_latched_at_a_high_rung_serves_only_if_it_did_before(canary, promoted):
    if promoted:
        canary.measure(10, gain=0.5)
    canary.annotate(rollback="target-only")
    canary.recreate(surviving=False)
    assert canary.settle().state is Rung.TARGET_ONLY
    assert len(canary.pods) == promoted


def test_a_latch_holds_each_way_in_which_its_bundle_was_written(canary):
    respelt = bundle(2, controller={"policy": "adaptive"})
    canary.measure(10, gain=-0.3)
    canary.apply(respelt)
    canary.recreate(surviving=False)
    canary.image = "runtime:2"
    assert canary.settle().phase is Phase.DISABLED


def test_a_latch_that_is_only_in_status_gets_its_object(canary):
    status = canary.measure(10, gain=-0.3)
    canary.latches = {}
    canary.status = status.replace(latches=tuple(it.replace(bundles=()) for it in status.latches))
    assert canary.settle().phase is Phase.ROLLED_BACK
    canary.recreate(surviving=False)
    canary.image = "runtime:2"
    assert canary.settle().phase is Phase.DISABLED


def test_a_stored_rollback_that_waited_for_its_seal_becomes_a_latch(serving):
    serving.spec["bundle"] = bundle(2)
    stored = serving.step().summary.status.to_json()
    del stored["ledger"]
    stored["revisions"][-1]["rollbackOnceSealed"] = "PRIOR_RELEASE"
    serving.status = ReleaseStatus.model_validate(stored)
    assert serving.settle().phase is Phase.ROLLED_BACK


@pytest.mark.parametrize("backup", ["none", "fresh", "from before the rollback"])
@pytest.mark.parametrize("rung", [None, Rung.TARGET_ONLY, Rung.PRIOR_RELEASE])
def test_a_release_over_its_own_objects_carries_on_with_the_same_pods(canary, rung, backup):
    early = canary.measure(10, gain=0.5)
    before = canary.annotate(rollback=rung) if rung else early
    pods, events = set(canary.pods), len(canary.events)
    canary.recreate(status={"none": None, "fresh": before}.get(backup, early))
    after = canary.settle()
    assert (after.phase, after.state, after.stable) == (before.phase, before.state, before.stable)
    assert set(canary.pods) == pods and after.attempt > before.attempt
    assert backup == "from before the rollback" or len(canary.events) == events


def test_pods_that_were_taken_back_must_confirm_a_rollback_like_any_other(serving):
    serving.recreate()
    (pod,) = serving.pods.values()
    serving.silence(pod, dialled_seconds=0)
    assert serving.annotate(rollback="unloaded").state is Rung.ENABLED


def test_pods_that_no_seal_accounts_for_count_in_the_state_until_they_confirm(serving):
    (pod,) = serving.pods.values()
    serving.recreate()
    serving.lose_seal(pod.revision)
    serving.deaf_pods.add(pod.name)
    serving.broken_revisions.add(replace(serving, spec={"bundle": bundle(2)}).revision)
    assert serving.apply(bundle(2)).state is Rung.ENABLED
    serving.deaf_pods.clear()
    assert serving.settle().state is Rung.TARGET_ONLY


def test_a_rolled_back_revision_stays_out_though_the_stable_ones_seal_is_lost(canary):
    stable = canary.measure(10, gain=-0.3).stable.revision
    canary.lose_seal(stable)
    since, pods = len(canary.plans), set(canary.pods)
    assert canary.settle().phase is Phase.ROLLED_BACK
    assert exposure_of(canary, canary.revision, since) == (False, False)
    assert (canary.condition("Stalled").reason, set(canary.pods)) == ("SealLost", pods)
    assert canary.apply(bundle(1)).phase is Phase.PROMOTED
    assert (canary.condition("Stalled").status, set(canary.pods)) == ("False", pods)


def test_pods_of_a_seal_that_came_back_changed_are_replaced(serving):
    (pod,) = serving.pods
    serving.lose_seal(serving.revision)
    serving.image = "runtime:2"
    serving.settle(30)
    assert pod not in serving.pods and serving.status.phase is Phase.CANARY


def test_forgetting_a_latch_lets_its_bundle_be_tried_and_brings_nothing_back(canary):
    bad = canary.promote(bundle(2))
    canary.annotate(rollback="true")
    assert "use specrelease.io/retry" in canary.annotate(forget=bad).commands[-1].message
    stable = canary.apply(bundle(3)).stable.revision
    assert not canary.annotate(forget="ffff").commands[-1].accepted
    status = canary.annotate(forget=bad[:5])
    assert (status.latches, canary.latches, status.stable.revision) == ((), {}, stable)
    assert canary.apply(bundle(2)).phase is Phase.CANARY


def test_pods_with_another_control_key_are_reported_and_rolled_only_by_a_retry(serving):
    serving.annotate(rollback="target-only")
    serving.other_key = {serving.revision}
    status = serving.settle()
    assert serving.condition("Stalled").reason == "ControlKeyMismatch" and serving.other_key
    status = serving.annotate(retry=status.attempt)
    assert not serving.other_key and status.phase is Phase.DISABLED


def test_a_seal_that_was_stored_without_its_status_inherits_no_promotion(serving):
    first, status = serving.revision, serving.status
    serving.lose_seal(first)
    serving.image = "runtime:2"
    serving.settle(2)
    serving.status = status
    assert serving.apply(bundle(2)).stable is None
