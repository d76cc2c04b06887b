import pytest

from specrelease_api.control import Directive, Seen
from specrelease_api.ladder import Rung, Scope, Trigger
from specrelease_api.reasons import Reason
from specrelease_api.triggers import Triggers
from specrelease_pod.governor.holds import Holds


def impose(holds, reason, now=0.0, **triggers):
    settings = Triggers.model_validate(triggers)
    return holds.impose(reason.cause("x"), settings, number=4, rung=Rung.ENABLED, now=now)


def recur(holds, reason, times, **triggers):
    now, disables = 0.0, []
    for _ in range(times):
        disables.append(impose(holds, reason, now, **triggers))
        now = disables[-1].until or now
        holds.lift(now, ())
    return disables


@pytest.fixture
def holds():
    return Holds("boot", ())


def test_a_suspension_lifts_only_after_its_back_off_and_once_the_reading_is_clear(holds):
    assert impose(holds, Reason.RESERVE_BREACHED).scope is Scope.POD
    assert impose(holds, Reason.RESERVE_BREACHED) is None
    for now, uneasy in ((29, ()), (31, {Reason.RESERVE_BREACHED})):
        holds.lift(now, uneasy)
        assert (holds.ceiling, holds.suspended_for) == (Rung.TARGET_ONLY, "ReserveBreached")
    holds.lift(31, {Reason.STABILITY_MARGIN_LOW})
    assert (holds.ceiling, holds.suspended_for) == (Rung.ENABLED, None)


def test_the_third_occurrence_latches(holds):
    disables = recur(holds, Reason.PROPOSER_FAILED, 3)
    assert [(it.until, it.latches) for it in disables] == [(30, False), (90, False), (None, True)]
    holds.lift(1e12, ())
    assert holds.ceiling is Rung.TARGET_ONLY


@pytest.mark.parametrize("reason", [it for it in Reason if it.by_load])
def test_what_traffic_can_cause_backs_off_to_a_limit_and_latches_only_if_asked(holds, reason):
    disables = recur(holds, reason, 2000)
    assert not any(it.latches for it in disables)
    assert disables[-1].until - disables[-1].time == 600
    assert recur(Holds("boot", ()), reason, 3, recovery={"latchOnLoad": True})[-1].latches


def test_a_reason_that_stays_away_is_forgotten(holds):
    last = recur(holds, Reason.PROPOSER_FAILED, 2)[-1]
    assert impose(holds, Reason.PROPOSER_FAILED, last.until + 6 * 3600).occurrence == 1


def test_a_restart_neither_shortens_a_back_off_nor_resets_the_count(holds):
    last = recur(holds, Reason.PROPOSER_FAILED, 2)[-1]
    restarted = Holds("another", [last])
    restarted.lift(last.until - 1, ())
    assert restarted.ceiling is Rung.TARGET_ONLY
    restarted.lift(last.until, ())
    assert impose(restarted, Reason.PROPOSER_FAILED, last.until).latches


def test_a_pod_goes_to_the_configured_rung_but_never_past_unloaded(holds):
    disable = impose(holds, Reason.PROPOSER_FAILED, capacity={"rung": "PRIOR_RELEASE"})
    assert disable.state_after is holds.ceiling is Rung.UNLOADED


@pytest.mark.parametrize("reason", [it for it in Reason if it.trigger is Trigger.READINESS])
def test_readiness_holds_nothing(holds, reason):
    assert (impose(holds, reason).latches, holds.ceiling) == (False, Rung.ENABLED)


def test_a_correctness_fault_is_told_once_even_under_another_latch(holds):
    recur(holds, Reason.PROPOSER_FAILED, 3)
    assert impose(holds, Reason.AUDIT_MISMATCH).latches
    assert impose(holds, Reason.CACHE_INVARIANT) is None


@pytest.mark.parametrize(
    ("rung", "boot", "epoch", "ceiling"),
    [
        (Rung.ENABLED, "boot", 4, Rung.TARGET_ONLY),
        (Rung.DRAINING, "boot", 4, Rung.TARGET_ONLY),
        (Rung.UNLOADED, "boot", 3, Rung.TARGET_ONLY),
        (Rung.UNLOADED, "earlier", 4, Rung.TARGET_ONLY),
        (Rung.TARGET_ONLY, "boot", 4, Rung.ENABLED),
    ],
)
def test_a_pod_keeps_its_latch_until_the_operator_holds_it(holds, rung, boot, epoch, ceiling):
    impose(holds, Reason.INVALID_VERDICT)
    seen = Seen(boot_id=boot, disable_count=epoch)
    holds.hand_over(Directive(release_id="id", rung=rung, seen=seen))
    assert holds.ceiling is ceiling
