import pytest

from specrelease_api.reasons import Reason
from specrelease_api.triggers import Triggers
from specrelease_pod.depth.load import LoadFit, Sign
from specrelease_pod.depth.signals import Signals, Utility
from specrelease_pod.governor.triggers import ArmedTriggers
from specrelease_pod.permit import PermitMode
from specrelease_pod.records import RoundRecord

LOSING = Utility(0.5, 0.25, 0.75)
UNSTABLE = LoadFit(arrival_rate=5, marginal_seconds=0.25, signs=(Sign.QUEUE_GROWTH,))


def signals(**readings):
    return Signals(**{"headroom_bytes": 1 << 30} | readings)


def second(gauges, depth=3, on_trial=False, **readings):
    gauges.record_round(RoundRecord(1, PermitMode.ON, 0, 1, depth=depth, seconds=1))
    cause = gauges.read(signals(**readings), on_trial=on_trial)
    return cause and (cause.reason_code, cause.observed_value, cause.threshold)


@pytest.fixture
def gauges():
    return ArmedTriggers(Triggers())


@pytest.mark.parametrize(
    ("readings", "seconds", "found"),
    [
        ({"headroom_bytes": -5}, 0, ("ReserveBreached", -5, 0)),
        ({"load": UNSTABLE}, 0, ("StabilityMarginLow", -0.25, 0.02)),
        ({"drift": 5}, 60, ("ProfileDrifted", 5, 4)),
        ({"utility": LOSING}, 60, ("GoodputBelowBaseline", -25, -10)),
    ],
)
def test_a_gauge_fires_with_its_reading_after_an_unbroken_dwell(gauges, readings, seconds, found):
    for _ in range(3):
        assert second(gauges) is None
        assert not any(second(gauges, **readings) for _ in range(seconds))
    assert second(gauges, **readings) == found


@pytest.mark.parametrize(
    "readings",
    [
        pytest.param({"drift": 3}, id="a busy machine"),
        pytest.param({"load": LoadFit(arrival_rate=5, marginal_seconds=1)}, id="a burst"),
        pytest.param({"load": UNSTABLE, "depth": 0}, id="overload at K=0"),
        pytest.param({"load": UNSTABLE, "utility": Utility(2, 1.5, 2.5)}, id="drafts that help"),
        pytest.param({"utility": Utility(0.7, 0.4, 1)}, id="a loss that is not sure"),
        pytest.param({"utility": LOSING, "on_trial": True}, id="a canary"),
    ],
)
def test_these_never_fire(gauges, readings):
    assert not any(second(gauges, **readings) for _ in range(300))


def test_neither_probes_nor_an_idle_pod_s_stale_readings_add_up(gauges):
    assert not any(second(gauges, depth=at % 5 == 0, utility=LOSING) for at in range(1000))
    stale = signals(drift=9, utility=LOSING)
    assert not any(gauges.read(stale, on_trial=False) for _ in range(1000))


def test_a_reading_just_inside_its_limit_is_not_yet_clear(gauges):
    near = signals(headroom_bytes=1, load=LoadFit(arrival_rate=0.97, marginal_seconds=1))
    assert gauges.uneasy(near) == {Reason.RESERVE_BREACHED, Reason.STABILITY_MARGIN_LOW}
    assert not gauges.uneasy(signals())
