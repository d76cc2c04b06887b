import pytest

from specrelease_api.control import LocalDisable
from specrelease_api.ladder import Cause, Rung, Scope, Trigger, steps_down
from specrelease_api.status import Phase
from specrelease_operator.decide.judge import judge
from specrelease_operator.decide.judge.disables import trip
from tests.operator.stand_in import bundle

SLOW = Cause(
    trigger=Trigger.PERFORMANCE, reason_code="Slow", message="slow", observed_value=-9, threshold=0
)


def raise_in(cluster, pod, trigger, scope, reason="Injected"):
    report = cluster.pods[pod.name].report
    disable = LocalDisable(
        number=report.disable_count + 1,
        time=cluster.now.timestamp(),
        scope=scope,
        cause=Cause(trigger=trigger, reason_code=reason, message="x"),
        state_before=Rung.ENABLED,
        state_after=Rung.TARGET_ONLY,
    )
    cluster.report(pod, disable_count=disable.number, disables=(*report.disables, disable))


@pytest.fixture
def slow_down(serving, monkeypatch):
    def tripping(state):
        return trip(state, state.current, SLOW)

    def once():
        with monkeypatch.context() as patch:
            patch.setitem(judge.__globals__, "watch_promoted", tripping)
            serving.step()
        return serving.settle(4)

    return once


def test_editing_the_triggers_reaches_the_pods_and_starts_no_canary(serving):
    before, pods = serving.status, set(serving.pods)
    status = serving.apply(triggers={"performance": {"maxTpotSeconds": 0.05}})
    assert (status.phase, status.attempt) == (Phase.PROMOTED, before.attempt)
    assert set(serving.pods) == pods
    (directive,) = serving.plan.desired.directives.values()
    assert directive.triggers.performance.max_tpot_seconds == 0.05


def test_a_suspension_backs_off_and_its_third_occurrence_latches(serving, slow_down):
    for seconds in (30, 60):
        status = slow_down()
        assert (status.phase, status.state) == (Phase.PROMOTED, Rung.TARGET_ONLY)
        assert "suspended until" in status.message
        assert not serving.plan.summary.is_settled
        assert slow_down().state is Rung.TARGET_ONLY, "it counts once"
        assert serving.wait(seconds - 15).state is Rung.TARGET_ONLY
        assert serving.wait(0).state is Rung.ENABLED
    assert "latched at occurrence 3" in slow_down().message
    status = serving.wait(10**6)
    assert (status.phase, status.state) == (Phase.DISABLED, Rung.TARGET_ONLY)
    walked = [(event.state_before, event.state_after) for event in serving.events]
    assert walked == 3 * steps_down(Rung.ENABLED, Rung.TARGET_ONLY)
    assert {(event.observed_value, event.threshold) for event in serving.events} == {(-9, 0)}


def test_suspensions_that_are_far_apart_never_latch(serving, slow_down):
    for _ in range(4):
        slow_down()
        assert serving.wait(7 * 3600).state is Rung.ENABLED


def test_a_suspension_never_goes_to_the_prior_release(serving, slow_down):
    serving.promote(bundle(2), triggers={"performance": {"rung": "PRIOR_RELEASE"}})
    assert slow_down().state is Rung.UNLOADED


def test_a_suspension_waits_for_a_pod_that_has_not_confirmed_it(serving, slow_down):
    (pod,) = serving.pods.values()
    serving.deaf_pods.add(pod.name)
    slow_down()
    serving.wait(70)
    assert serving.pods[pod.name].stopping


@pytest.mark.parametrize(
    ("trigger", "triggers", "target", "state"),
    [
        (Trigger.CAPACITY, {}, "org/target", Rung.TARGET_ONLY),
        (Trigger.CAPACITY, {"capacity": {"rung": "PRIOR_RELEASE"}}, "org/other", Rung.UNLOADED),
        (Trigger.PERFORMANCE, {"performance": {"rung": "UNLOADED"}}, "org/target", Rung.UNLOADED),
        (
            Trigger.CORRECTNESS,
            {"correctness": {"rung": "TARGET_ONLY"}},
            "org/target",
            Rung.TARGET_ONLY,
        ),
    ],
)
def test_what_a_pod_latches_spreads_to_the_triggers_rung(serving, trigger, triggers, target, state):
    serving.promote(bundle(2, target), replicas=3, triggers=triggers)
    raise_in(serving, serving.pods_of(serving.revision)[0], trigger, Scope.RELEASE)
    status = serving.wait(10**6)
    assert (status.phase, status.state) == (Phase.DISABLED, state)
    assert {pod.report.rung for pod in serving.pods.values()} == {state}


def test_a_latch_is_recorded_from_the_rung_that_the_pod_fell_from(serving):
    (pod,) = serving.pods.values()
    serving.deaf_pods.add(pod.name)
    serving.report(pod, rung=Rung.TARGET_ONLY)
    assert serving.settle().state is Rung.TARGET_ONLY
    raise_in(serving, pod, Trigger.CAPACITY, Scope.RELEASE)
    serving.deaf_pods.clear()
    serving.settle()
    walked = [(event.state_before, event.state_after) for event in serving.events]
    assert walked == steps_down(Rung.ENABLED, Rung.TARGET_ONLY)


def test_readiness_writes_one_event_for_each_reason_and_window_across_pods(serving):
    serving.apply(replicas=5)
    for window in (1, 2):
        for _ in range(3):
            for pod in serving.pods.values():
                for reason in ("A", "B"):
                    raise_in(serving, pod, Trigger.READINESS, Scope.REQUEST, reason)
            assert serving.settle().state is Rung.ENABLED
        assert [event.reason_code for event in serving.events] == ["A", "B"] * window
        serving.wait(3600)


def test_a_storm_writes_a_bounded_number_of_events_and_hides_no_latch(serving):
    serving.apply(replicas=30)
    for _ in range(10):
        for pod in serving.pods.values():
            raise_in(serving, pod, Trigger.CAPACITY, Scope.POD)
        serving.step()
    assert len(serving.events) == 20
    assert [notice.reason for notice in serving.notices].count("DisableStorm") == 1
    for pod in serving.pods.values():
        raise_in(serving, pod, Trigger.CORRECTNESS, Scope.RELEASE)
    assert serving.settle().state is Rung.UNLOADED
    assert len(serving.events) == 20 + len(steps_down(Rung.ENABLED, Rung.UNLOADED))


def test_a_disable_that_is_reported_again_spends_the_budget_once(serving):
    (pod,) = serving.pods.values()
    serving.deaf_pods.add(pod.name)
    raise_in(serving, pod, Trigger.CAPACITY, Scope.POD)
    serving.settle()
    assert len(serving.events) == 1


def test_status_names_a_pod_that_has_suspended_itself(serving):
    (pod,) = serving.pods.values()
    serving.report(pod, suspended_for="ReserveBreached")
    assert f"suspended in {pod.name} (ReserveBreached)" in serving.settle().message
    assert serving.condition("Stalled").status == "False"


def test_an_event_that_no_pod_raised_keeps_the_last_decision_of_one(serving):
    (pod,) = serving.pods.values()
    serving.report(pod, controller_decision_id="7", controller_decision={"id": "7", "depth": 3})
    serving.annotate(rollback="target-only")
    assert [event.controller_decision for event in serving.events] == [{"id": "7", "depth": 3}] * 2
