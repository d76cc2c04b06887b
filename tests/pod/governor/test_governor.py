import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specrelease_api.control import Grant, Mode, Replayed, Seen
from specrelease_api.ladder import Rung, Scope
from specrelease_api.reasons import Reason
from specrelease_pod.depth.signals import Signals, Utility
from specrelease_pod.fault import Fault, FaultKind
from specrelease_pod.governor.exposure import PERMIT_SECONDS
from specrelease_pod.governor.holds import StoredDisables
from specrelease_pod.permit import PermitMode
from specrelease_pod.records import Departure, RequestTokens, RoundRecord
from tests.pod.governor.stand_in import ON, GovernedPod

BLOCKS = Grant(mode=Mode.BLOCKS, trial="a", allowance=10**9, block_seconds=1, block_decode_times=0)
ROOMY = Signals(headroom_bytes=1 << 30)


def test_a_permit_gives_each_batch_its_depth():
    pod = GovernedPod()
    assert [pod.round(batch) for batch in (1, 2, 3, 50)] == [4, 4, 2, 2]


def test_a_lowering_directive_stops_drafts_before_the_engine_has_confirmed_anything():
    pod = GovernedPod()
    pod.direct(Rung.DRAINING, seen=None)
    pod.governor.confirm(Rung.ENABLED)
    assert pod.round() == 0


def test_nothing_speculates_until_the_engine_has_confirmed_enabled():
    pod = GovernedPod()
    pod.governor.confirm(Rung.TARGET_ONLY)
    assert (pod.governor.goal, pod.round()) == (Rung.ENABLED, 0)


def test_an_engine_whose_governor_stalls_falls_to_depth_zero_and_comes_back_with_it():
    pod = GovernedPod()
    assert all(pod.run(10))
    pod.run(PERMIT_SECONDS, stalled=True)
    assert not any(pod.run(5, stalled=True))
    assert pod.round()


@pytest.mark.parametrize("stalled", [False, True])
def test_no_permit_outlives_its_grant(stalled):
    pod = GovernedPod(ON.replace(expires_in=0.49))
    assert pod.round() and all(pod.run(0.48, stalled=stalled))
    assert not any(pod.run(3, stalled=stalled))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.integers(0, 40),
    st.lists(st.tuples(st.integers(0, 900), st.integers(1, 30), st.booleans()), max_size=12),
)
def test_the_allowance_holds_however_late_the_governor_hears_of_rounds(lag, steps):
    pod, allowance = GovernedPod(BLOCKS.replace(allowance=0), lag), 0
    pod.run(2)
    for more, batch, stalled in steps:
        allowance += more
        pod.direct(grant=BLOCKS.replace(allowance=allowance))
        pod.round()
        pod.run(0.7, batch, stalled=stalled)
        assert pod.speculated <= allowance


def test_a_governor_that_lags_a_little_still_measures_the_true_gain():
    pod = GovernedPod(BLOCKS, lag=3)
    pod.run(30)
    pairs = pod.governor.report("id").pairs
    rates = [(it.speculative.tokens / it.speculative.request_seconds) for it in pairs]
    assert len(pairs) > 10 and rates == pytest.approx([250] * len(pairs))


def test_a_pair_in_which_the_permit_expired_is_discarded():
    pod = GovernedPod(BLOCKS.replace(block_seconds=3))
    while not pod.round():
        pass
    pod.run(2.8, stalled=True)
    pod.run(3.5)
    assert pod.governor.report("id").pairs == ()


def test_a_replayed_canary_keeps_its_clients_at_depth_zero():
    assert not any(GovernedPod(BLOCKS.replace(replay=Replayed())).run(5))
    assert all(GovernedPod(ON.replace(replay=Replayed())).run(5))


def test_a_fault_stops_drafts_at_once_and_a_directive_on_its_way_cannot_undo_that():
    pod = GovernedPod()
    disable = pod.governor.record(Fault(FaultKind.PROPOSER_FAILED, "x"))
    assert (disable.number, disable.scope, disable.until) == (1, Scope.POD, pod.time() + 30)
    assert not any(pod.run(31))
    pod.governor.look(ROOMY)
    pod.direct(seen=Seen(boot_id="boot", disable_count=0))
    assert pod.round() == 0
    pod.direct()
    assert pod.round()


def test_a_signal_suspends_the_pod_until_it_is_well_clear():
    pod = GovernedPod()
    disable = pod.governor.look(Signals(headroom_bytes=-1))
    assert disable.cause.reason_code == pod.governor.report("id").suspended_for == "ReserveBreached"
    pod.direct()
    pod.now += 60
    for signals, uneasy in ((Signals(headroom_bytes=1), ()), (ROOMY, [Reason.RESERVE_BREACHED])):
        assert pod.governor.look(signals, uneasy) is None
        assert pod.governor.goal is Rung.TARGET_ONLY
    pod.governor.look(ROOMY)
    assert pod.governor.goal is Rung.ENABLED


def test_a_loss_suspends_the_pod_after_its_dwell_and_stale_signals_do_not_keep_it_down():
    stale = Signals(headroom_bytes=1 << 30, utility=Utility(0, 0, 0), acceptance=(0, 0))
    pod = GovernedPod()
    pod.run(59)
    assert pod.governor.look(stale) is None
    pod.run(2)
    assert pod.governor.look(stale).cause.reason_code == "GoodputBelowBaseline"
    pod.direct()
    pod.now += 31
    assert pod.governor.look(stale) is None
    assert pod.governor.goal is Rung.ENABLED


def test_a_latch_that_the_operator_has_not_seen_outlives_a_restart():
    latch = GovernedPod().governor.record(Fault(FaultKind.AUDIT_MISMATCH, "x"))
    restarted = GovernedPod(stored=StoredDisables(disable_count=1, disables=(latch,)))
    assert (restarted.governor.rung, restarted.round()) == (Rung.TARGET_ONLY, 0)


def test_readiness_lowers_nothing_and_is_told_once_in_a_window_with_its_count():
    pod, behind = GovernedPod(), Fault(FaultKind.DRAFT_CACHE_BEHIND, "x", 3)
    assert pod.governor.record(behind).cause.observed_value == 3
    assert pod.governor.record(behind) is None and pod.round()
    pod.now += 3600
    assert pod.governor.record(behind).cause.observed_value == 6
    assert pod.governor.unready == {"DraftCacheBehind": 9}


def test_a_request_whose_arrival_was_missed_is_metered_and_harms_nothing():
    governor = GovernedPod().governor
    governor.record(RoundRecord(1, PermitMode.ON, 0, 1, (RequestTokens(7, 3, 2, 2),)))
    assert governor.record(Departure(7, 1)) is None
    assert governor.report("id").meter.speculated_tokens == 3
