from datetime import timedelta

import pytest

from specrelease_api.ladder import Rung
from specrelease_api.names import APPLIED_BY, SIGNED
from specrelease_api.status import Phase
from tests.operator.stand_in import Cluster, bundle

TWO_STAGES = {
    "stages": [
        {"name": "small", "exposure": 5, "durationSeconds": 0},
        {"name": "full", "exposure": 25},
    ]
}
A_WEEK = 7 * 86400


def awaited_id(status):
    return f"{status.release_id}/{status.attempt}"


def rungs(cluster):
    return {pod.report.rung for pod in cluster.pods.values()}


def test_a_stop_covers_a_later_bundle_and_lifting_it_leaves_the_latches(serving):
    first = serving.revision
    status = serving.hold("Stop", reason="INC-1")
    assert (rungs(serving), status.holds("Stalled").reason) == ({Rung.TARGET_ONLY}, "Stopped")
    assert "INC-1" in serving.events[-1].message
    serving.apply(bundle(2))
    assert Rung.ENABLED not in rungs(serving) and not serving.wait(A_WEEK).latches
    serving.annotate(rollback="true")
    status = serving.lift_holds()
    assert (status.stable.revision, rungs(serving)) == (first, {Rung.ENABLED})
    assert status.phase is Phase.ROLLED_BACK


def test_a_release_that_is_made_under_a_stop_never_speculates():
    cluster = Cluster(spec={"bundle": bundle()})
    cluster.hold("Stop", max_state="UNLOADED")
    cluster.annotate(promote=1)
    directed = {it.rung for plan in cluster.plans for it in plan.desired.directives.values()}
    assert directed == {Rung.UNLOADED}


def test_in_a_freeze_no_candidate_starts_until_the_window_ends(serving):
    ends = serving.now + timedelta(hours=1)
    serving.hold("Freeze", ends=ends)
    status = serving.apply(bundle(2))
    assert (status.candidate.pods, status.holds("Reconciling").reason) == (0, "Frozen")
    assert serving.wait(3600).phase is Phase.CANARY


def test_a_freeze_keeps_a_first_bundle_that_was_never_promoted():
    cluster = Cluster()
    first = cluster.apply(bundle(1)).progress.revision
    cluster.hold("Freeze")
    assert cluster.apply(bundle(2)).serving == f"{first} 1/1"


def test_a_window_that_has_yet_to_open_holds_nothing(canary):
    canary.hold("Freeze", starts=canary.now + timedelta(hours=1))
    assert canary.measure(10, gain=0.5).phase is Phase.PROMOTED


@pytest.mark.parametrize("type_", ["Freeze", "Pause", "Approval"])
def test_nothing_advances_or_fails_for_waiting(canary, type_):
    canary.hold(type_)
    canary.measure(10, gain=0.5)
    status = canary.wait(A_WEEK)
    assert (status.phase, status.holds("Stalled")) == (Phase.CANARY, None)
    assert canary.lift_holds().phase is Phase.PROMOTED


@pytest.mark.parametrize("type_", ["Freeze", "Approval"])
def test_harm_still_rolls_back_what_waits_to_be_promoted_by_hand(canary, type_):
    canary.hold(type_)
    canary.annotate(promote=2)
    assert canary.measure(10, gain=-0.5).phase is Phase.ROLLED_BACK


@pytest.mark.parametrize("how", ["rollback", "undo", "revert"])
def test_every_way_back_works_in_a_freeze(serving, how):
    first, written = serving.revision, serving.spec["bundle"]
    serving.promote(bundle(2))
    serving.hold("Freeze")
    status = serving.apply(written) if how == "revert" else serving.annotate(**{how: "true"})
    assert status.serving == f"{first} 1/1"
    serving.apply(bundle(2))
    assert serving.annotate(retry=serving.status.attempt).serving == f"{first} 1/1"


@pytest.mark.parametrize(("stage", "awaited"), [("full", "full"), ("renamed", "Promotion")])
def test_a_step_waits_for_an_approval_that_names_its_release_id(serving, stage, awaited):
    serving.hold("Approval", stage=stage)
    status = serving.apply(bundle(2), canary=TWO_STAGES)
    assert not serving.annotate(approve=awaited_id(status)).commands[-1].accepted
    serving.measure(10, gain=0.5)
    status = serving.measure(10, gain=0.5)
    assert status.progress.awaits_approval == awaited
    assert status.holds("Reconciling").reason == "AwaitingApproval"
    for wrong in (status.stable.release_id, status.release_id[:12], "true"):
        assert not serving.annotate(approve=wrong).commands[-1].accepted
    status = serving.annotate(approve=awaited_id(status))
    assert (status.phase if awaited == "Promotion" else status.stage) in (Phase.PROMOTED, "full")


@pytest.fixture
def waiting(canary):
    canary.hold("Approval")
    assert canary.annotate(promote=2).progress.awaits_approval
    return canary


def test_an_approval_does_not_come_with_an_edit_or_outlast_its_attempt(waiting):
    waiting.spec["template"] = {"spec": {"nodeSelector": {"pool": "other"}}}
    status = waiting.annotate(approve=awaited_id(waiting.status))
    assert (status.commands[-1].accepted, status.progress.approved) == (False, None)


def test_whoever_applied_it_cannot_approve_it(waiting):
    identity = awaited_id(waiting.status)
    for user, phase in (("ann", Phase.CANARY), ("bob", Phase.PROMOTED)):
        waiting.annotations |= {APPLIED_BY: "ann", SIGNED: f"approve={identity} {user}"}
        assert waiting.annotate(approve=identity).phase is phase


def test_nothing_is_approved_where_the_api_server_checks_no_right(waiting):
    waiting.vouches = False
    assert "admission" in waiting.annotate(approve=awaited_id(waiting.status)).commands[-1].message


@pytest.mark.parametrize("stage", [None, "full"])
def test_no_stage_takes_most_of_the_traffic_unapproved(serving, stage):
    first = serving.revision
    serving.hold("Approval", stage=stage)
    stages = [{"name": "all", "exposure": 100, "weight": 100}]
    status = serving.apply(bundle(2), canary={"stages": stages})
    assert (status.progress.awaits_approval, status.serving) == ("all", f"{first} 1/1")
    assert not serving.annotate(promote=status.attempt).commands[-1].accepted


def test_an_approval_that_was_meant_for_another_template_is_refused(waiting):
    identity, seen = waiting.status.release_id, waiting.status.attempt
    status = waiting.apply(template={"spec": {"nodeSelector": {"pool": "other"}}})
    assert waiting.annotate(promote=status.attempt).progress.awaits_approval
    for stale in (identity, f"{identity}/{seen}"):
        assert not waiting.annotate(approve=stale).commands[-1].accepted
    assert waiting.annotate(approve=f"{identity}/{status.attempt}").phase is Phase.PROMOTED


def test_in_a_freeze_forgetting_a_latch_turns_nothing_on(serving):
    first = serving.revision
    serving.annotate(rollback="target-only")
    serving.hold("Freeze")
    serving.apply(bundle(2))
    assert not serving.annotate(forget=first).commands[-1].accepted
    assert rungs(serving) == {Rung.TARGET_ONLY}


def test_in_a_freeze_undo_does_not_go_forward(serving):
    first, written = serving.revision, serving.spec["bundle"]
    serving.promote(bundle(2))
    second = serving.revision
    serving.apply(written)
    serving.hold("Freeze")
    assert serving.annotate(undo=second).serving == f"{first} 1/1"


def test_in_a_freeze_scaling_to_zero_starts_no_new_bundle(serving):
    serving.hold("Freeze")
    serving.apply(replicas=0)
    serving.apply(bundle(2))
    assert serving.apply(replicas=1).candidate.pods == 0
