import pytest

from specrelease_api.ladder import LADDER, Rung, Scope, Trigger, steps_down
from specrelease_api.names import ROLLBACK
from specrelease_api.status import Phase
from tests.operator.stand_in import bundle


def walked(cluster):
    return [(event.state_before, event.state_after) for event in cluster.events]


@pytest.mark.parametrize("promoted", [False, True])
@pytest.mark.parametrize("rung", LADDER[1:])
def test_a_rollback_passes_each_rung_and_stops_where_it_was_asked(canary, rung, promoted):
    if promoted:
        canary.measure(10, gain=0.5)
    status = canary.annotate(rollback=rung)
    assert (status.state, status.stage) == (rung, None if promoted else "full")
    assert status.phase is (Phase.ROLLED_BACK if rung is Rung.PRIOR_RELEASE else Phase.DISABLED)
    assert walked(canary) == steps_down(Rung.ENABLED, rung)
    assert {(e.reason_code, e.failure_epoch, e.release_id) for e in canary.events} == {
        ("ManualRollback", 1, status.release_id)
    }
    assert ROLLBACK not in canary.annotations
    assert canary.condition("Ready").status == "True"


@pytest.mark.parametrize(
    ("value", "state"),
    [
        ("target-only", Rung.TARGET_ONLY),
        (" Proposer_Quiesced ", Rung.PROPOSER_QUIESCED),
        ("True", Rung.PRIOR_RELEASE),
        ("enabled", None),
        ("false", None),
        ("", None),
        ("x" * 10_000, None),
    ],
)
def test_the_rung_may_be_spelt_loosely_and_nonsense_is_answered(canary, value, state):
    status = canary.annotate(rollback=value)
    assert status.state is (state or Rung.ENABLED)
    assert status.commands[-1].accepted is (state is not None)
    assert ("CommandRefused" in [notice.reason for notice in canary.notices]) is (state is None)


def test_with_no_prior_release_it_stops_at_unloaded_and_says_so(serving):
    status = serving.annotate(rollback="true")
    assert (status.phase, status.state) == (Phase.DISABLED, Rung.UNLOADED)
    assert "no prior release" in status.message
    assert status.stable.ready_pods == 1


def test_status_claims_a_rung_only_after_the_pods_confirm_it(canary):
    canary.annotations[ROLLBACK] = "unloaded"
    plan = canary.step()
    assert plan.desired.directives[canary.pods_of(canary.revision)[0].name].rung is Rung.UNLOADED
    assert (plan.summary.status.state, plan.state.disable_events) == (Rung.ENABLED, ())
    assert plan.summary.status.phase is Phase.CANARY


def test_once_it_is_out_only_a_higher_rung_addresses_the_serving_revision(canary):
    canary.annotate(rollback="true")
    events = len(canary.events)
    status = canary.annotate(rollback="true")
    assert (status.stable.state, len(canary.events)) == (Rung.ENABLED, events)
    assert canary.annotate(rollback="target_only").stable.state is Rung.TARGET_ONLY


def test_the_prior_release_comes_back_at_its_own_last_rung(serving):
    serving.annotate(rollback="proposer-quiesced")
    serving.promote(bundle(2))
    assert serving.annotate(rollback="true").stable.state is Rung.PROPOSER_QUIESCED


@pytest.mark.parametrize("rung", [Rung.TARGET_ONLY, Rung.PRIOR_RELEASE])
def test_a_rollback_before_sealing_becomes_a_latch_on_that_bundle_alone(serving, rung):
    serving.annotations[ROLLBACK] = rung
    serving.apply(bundle(2))
    serving.apply(bundle(3))
    status = serving.apply(bundle(2))
    assert (status.state, status.stable.state) == (rung, Rung.ENABLED)
    assert serving.annotate(retry=status.attempt).phase is Phase.CANARY


@pytest.mark.parametrize("removed", [False, True])
def test_a_command_left_over_from_a_crash_is_told_from_one_given_again(canary, removed):
    canary.annotations[ROLLBACK] = "true"
    canary.removes_annotations = removed
    canary.step()
    canary.annotations[ROLLBACK] = "true"
    canary.removes_annotations = True
    assert (canary.apply(bundle(3)).phase is Phase.ROLLED_BACK) is removed
    assert ROLLBACK not in canary.annotations


@pytest.mark.parametrize("other", ["retry", "promote"])
def test_rollback_beats_the_other_commands(canary, other):
    status = canary.annotate(rollback="true", **{other: canary.status.attempt})
    assert status.phase is Phase.ROLLED_BACK
    assert [command.accepted for command in status.commands] == [True, False]


@pytest.mark.parametrize("command", ["retry", "promote"])
def test_a_stale_attempt_number_is_refused(canary, command):
    attempt = canary.status.attempt
    status = canary.annotate(**{command: attempt - 1})
    assert (status.phase, status.attempt) == (Phase.CANARY, attempt)
    assert f"which is {attempt}" in status.commands[-1].message


def test_promote_skips_the_stages_and_is_recorded_as_by_hand(canary):
    status = canary.annotate(promote=canary.status.attempt)
    assert (status.phase, status.message) == (Phase.PROMOTED, "promoted by hand")


def test_promote_does_not_lift_a_latch(canary):
    canary.measure(10, gain=-0.3)
    assert canary.annotate(promote=canary.status.attempt).phase is Phase.ROLLED_BACK


@pytest.mark.parametrize(
    "event",
    [
        lambda cluster: cluster.pods.clear(),
        lambda cluster: cluster.apply(replicas=3),
        lambda cluster: cluster.apply(maxState="UNLOADED") and cluster.apply(maxState="ENABLED"),
        lambda cluster: cluster.apply(bundle(9)) and cluster.apply(bundle(2)),
        lambda cluster: cluster.apply(bundle(2, controller={"policy": "adaptive"})),
        lambda cluster: cluster.apply(canary={"stages": [{"name": "new", "exposure": 9}]}),
    ],
    ids=["restart", "scale-up", "ceiling", "away-and-back", "respelling", "new-rules"],
)
def test_a_latch_outlasts(canary, event):
    canary.measure(10, gain=0.5)
    latched = canary.annotate(rollback="target-only").release_id
    start = len(canary.plans)
    event(canary)
    assert canary.settle().phase is Phase.DISABLED
    directives = [d for plan in canary.plans[start:] for d in plan.desired.directives.values()]
    rungs = {directive.rung for directive in directives if directive.release_id == latched}
    assert rungs and rungs <= {Rung.TARGET_ONLY, Rung.UNLOADED}


def test_a_retry_after_a_failed_gate_gathers_fresh_evidence(canary):
    attempt = canary.measure(10, gain=-0.3).attempt
    status = canary.annotate(retry=attempt)
    assert (status.phase, status.attempt) == (Phase.CANARY, attempt + 1)
    assert status.progress.stages[-1].pairs == 0


@pytest.mark.parametrize(("by_hand", "phase"), [(True, Phase.PROMOTED), (False, Phase.CANARY)])
def test_a_retry_restores_only_what_was_rolled_back_by_hand(canary, by_hand, phase):
    canary.measure(10, gain=0.5)
    if not by_hand:
        canary.disable_locally(canary.pods_of(canary.revision)[0])
    canary.annotate(rollback="true")
    status = canary.annotate(retry=canary.status.attempt)
    assert (status.phase, status.stable.revision == canary.revision) == (phase, by_hand)


def test_max_state_lowers_every_revision_and_lifts_without_a_retry(canary):
    status = canary.apply(maxState="TARGET_ONLY")
    assert status.state is status.stable.state is Rung.TARGET_ONLY
    assert [event.reason_code for event in canary.events] == ["MaxState"] * 4
    assert canary.wait(24 * 3600).phase is Phase.CANARY
    status = canary.apply(maxState="ENABLED")
    assert status.state is status.stable.state is Rung.ENABLED


@pytest.mark.parametrize(
    ("promoted", "target", "state"),
    [
        (False, "org/other", Rung.PRIOR_RELEASE),
        (True, "org/target", Rung.PRIOR_RELEASE),
        (True, "org/other", Rung.UNLOADED),
    ],
)
def test_a_correctness_fault_in_one_pod_takes_the_release_down(serving, promoted, target, state):
    serving.apply(bundle(2, target), replicas=4)
    if promoted:
        serving.keep_pace()
        serving.measure(10, gain=0.5)
    pod = serving.pods_of(serving.revision)[0]
    serving.disable_locally(pod)
    assert serving.settle().state is state
    assert walked(serving) == steps_down(Rung.ENABLED, state)
    assert {(e.pod, e.observed_value, e.scope) for e in serving.events} == {
        (pod.name, 3, Scope.RELEASE)
    }


def test_another_kind_of_local_disable_is_recorded_and_not_spread(serving):
    serving.apply(replicas=2)
    serving.disable_locally(serving.pods_of(serving.revision)[0], Trigger.CAPACITY, Scope.POD)
    assert serving.settle().phase is Phase.PROMOTED
    assert [event.scope for event in serving.events] == [Scope.POD]


def test_an_unreachable_pod_holds_the_rung_back_until_it_is_deleted(serving):
    serving.apply(replicas=2)
    pod = serving.pods_of(serving.revision)[0]
    serving.silence(pod)
    assert serving.annotate(rollback="unloaded").state is Rung.ENABLED
    assert not serving.pods[pod.name].stopping
    assert serving.wait(60).state is Rung.ENABLED
    assert serving.pods[pod.name].stopping
    assert pod.name in serving.wait(60).message
    assert serving.condition("Stalled").reason == "RungNotConfirmed"
    serving.deaf_pods.clear()
    assert serving.settle().state is Rung.UNLOADED


def test_a_new_operator_deletes_no_pod_that_it_has_not_waited_for(serving):
    serving.apply(replicas=3)
    deaf, *healthy = serving.pods_of(serving.revision)
    serving.silence(deaf)
    serving.annotate(rollback="target-only")
    for pod in (deaf, *healthy):
        serving.silence(pod, dialled_seconds=0)
    serving.wait(600)
    assert not any(pod.stopping for pod in serving.pods.values())
    for pod in (deaf, *healthy):
        serving.silence(pod, dialled_seconds=600)
    serving.settle()
    assert [pod.name for pod in serving.pods.values() if pod.stopping] == [deaf.name]


def test_a_pod_that_fell_silent_after_its_grant_is_assumed_to_speculate(serving):
    serving.apply(maxState="UNLOADED")
    (pod,) = serving.pods.values()
    serving.spec["maxState"] = "ENABLED"
    serving.step()
    serving.silence(pod)
    assert serving.annotate(rollback="unloaded").state is Rung.ENABLED
    serving.wait(61)
    assert serving.pods[pod.name].stopping


def test_a_latch_where_the_ceiling_already_holds_is_still_recorded(serving):
    serving.apply(maxState="TARGET_ONLY")
    serving.annotate(rollback="target-only")
    assert [event.reason_code for event in serving.events] == ["MaxState"] * 2 + ["ManualRollback"]


@pytest.mark.parametrize("forgotten", [False, True])
def test_a_tag_that_moves_does_not_lift_the_latch_on_a_bundle(canary, forgotten):
    canary.measure(10, gain=-0.3)
    canary.apply(bundle(1), rollout={"historyLimit": 1})
    if forgotten:
        canary.apply(bundle(3))
        canary.annotate(rollback="true")
    canary.image = "runtime:2"
    status = canary.apply(bundle(2))
    assert status.phase is Phase.ROLLED_BACK
    assert canary.annotate(retry=status.attempt).phase is Phase.CANARY


def test_a_lost_seal_that_comes_back_as_another_release_is_not_promoted(serving):
    serving.seals, serving.image = {}, "runtime:2"
    assert serving.settle().phase is Phase.CANARY


def test_a_bundle_rolled_back_by_hand_can_be_restored_after_leaving_the_spec(canary):
    canary.measure(10, gain=0.5)
    canary.annotate(rollback="true")
    canary.apply(bundle(1))
    assert canary.annotate(retry=canary.apply(bundle(2)).attempt).phase is Phase.PROMOTED
