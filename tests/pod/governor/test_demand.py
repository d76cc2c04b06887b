import random

import pytest

from specrelease_api.blocks import level_of
from specrelease_api.control import Grant
from specrelease_pod.governor.clock_blocks import ClockBlocks
from specrelease_pod.governor.demand import DemandMeter
from specrelease_pod.governor.progress import Progress

FIXED, EACH, TOKENS = 0.01, 0.002, 40


def serve(meter, seconds, *, rate=None, clients=0, slower=1.0):
    """Returns the request-seconds for each token."""
    arrivals, lengths, left = random.Random(0), random.Random(1), []
    now = due = spent = made = 0
    while now < seconds:
        if rate and not left:
            now = max(now, due)
        new = clients - len(left) if clients else 0
        while rate and due <= now:
            new, due = new + 1, due + arrivals.expovariate(rate)
        took = slower * (FIXED + EACH * len(left))
        meter.record(Progress(now, now + took, dict.fromkeys(range(len(left)), 1), (0.1,) * new))
        now, spent, made = now + took, spent + took * len(left), made + len(left)
        left = [it - 1 for it in left if it > 1]
        left += [1 + int(lengths.expovariate(1 / TOKENS)) for _ in range(new)]
    return spent / made


@pytest.mark.parametrize("load", [{"rate": 1}, {"rate": 6}, {"clients": 8}])
def test_the_weights_add_up_to_what_slower_rounds_really_cost(load):
    usual = serve(meter := DemandMeter(), 600, **load)
    demand, slowed = meter.pop(), serve(DemandMeter(), 600, **load, slower=1.03)
    knock_on = sum(demand.weights.values()) / demand.request_seconds
    assert knock_on == pytest.approx((slowed / usual - 1) / 0.03, rel=0.12)
    assert meter.pop().request_seconds == 0


def test_a_day_is_known_after_24_hours_and_forgets_the_one_before():
    meter, days = DemandMeter(), []
    for hour in range(49):
        batch = 16 if hour == 3 else 2
        meter.record(Progress(3600 * hour, 3600 * hour + 3599, dict.fromkeys(range(batch), 1)))
        days.append(meter.day)
    assert days[23] is None
    assert (days[24].peak, days[48].peak) == (16, 2)
    assert days[48].demand.request_seconds == 24 * 2 * 3599


def test_its_seconds_are_those_of_decoding_whatever_the_batch():
    meter = DemandMeter()
    for start, batch in ((0, 4), (10, 0), (20, 1)):
        meter.record(Progress(start, start + 2, dict.fromkeys(range(batch), 1)))
    assert (meter.pop().seconds, meter.pop().seconds) == (4, 0)


def test_a_pod_with_no_record_of_rounds_knows_its_day_from_its_open_requests():
    blocks = ClockBlocks(speculative=False)
    blocks.regrant(Grant(trial="a"), 0)
    for minute in range(1, 24 * 60 + 3):
        blocks.sample_load(60 * minute, 12 if 120 < minute <= 240 else minute % 2)
    assert blocks.trial.meter.day.peak == pytest.approx(12, abs=0.8)
    weights = blocks.trial.meter.day.demand.weights
    assert (weights[0], weights[level_of(12)]) == pytest.approx((11 * 3600, 12 * 7200), rel=0.01)
