import random

import pytest

from specrelease_pod.depth.load import LoadWatch, Sign

FIXED, ROW, TOKENS = 0.01, 0.002, 20


def serve(rate, max_batch=1000, seconds=30):
    """Poisson arrivals at a server whose C1 is 0.2 s and C2 0.04 s: the load, and mean latency."""
    chance, watch, now = random.Random(0), LoadWatch(0.0), 0.0
    arrival, queue, latencies = 0.0, [], []
    while now < seconds:
        now = now if queue else max(now, arrival)
        while arrival <= now:
            queue.append([arrival, TOKENS])
            watch.tick.arrivals += 1
            arrival += chance.expovariate(rate)
        batch = queue[:max_batch]
        took = FIXED + ROW * len(batch)
        watch.record(len(batch), len(batch), took)
        for request in batch:
            if request[1] == TOKENS:
                watch.tick.admissions += 1
                watch.tick.admission_seconds += now - request[0]
            request[1] -= 1
        now += took
        latencies += [now - arrived for arrived, left in batch if not left]
        watch.tick.departures += sum(not left for _, left in batch)
        queue = [it for it in queue if it[1]]
        if watch.is_due(now):
            watch.advance(now, max(len(queue) - max_batch, 0), None)
    return watch, sum(latencies) / max(len(latencies), 1)


def test_the_fitted_model_has_the_true_costs_and_predicts_the_latency():
    watch, latency = serve(rate=12)
    load = watch.load
    assert (load.fixed_seconds, load.marginal_seconds) == pytest.approx((0.2, 0.04), rel=0.03)
    assert load.margin == pytest.approx(1 - 12 * 0.04, abs=0.06)
    assert load.fixed_seconds / load.margin == pytest.approx(latency, rel=0.2)
    assert load.signs == ()


def test_past_the_boundary_there_is_no_prediction_and_the_signs_are_on():
    load = serve(rate=35, max_batch=16)[0].load
    assert load.margin < 0 and load.is_saturated
    assert set(load.signs) == {Sign.THIN_MARGIN, Sign.QUEUE_GROWTH, Sign.ADMISSION_DELAY}


def test_a_few_requests_give_no_margin():
    assert serve(rate=0.1)[0].load.margin is None


def test_the_other_signs_show_and_an_idle_spell_clears_them():
    watch, _ = serve(rate=12)
    watch.tick.preemptions, watch.tick.lost_rows = 100, 2000
    watch.tick.rounds += [(1, 0.1)] * 40
    watch.advance(31, 0, drift=1.5)
    signs = Sign.PREEMPTION, Sign.CACHE_CHURN, Sign.RESIDUAL_DRIFT, Sign.TAIL_GAP
    assert watch.load.signs == signs
    watch.advance(100, 0, None)
    assert (watch.load.signs, watch.load.arrival_rate) == ((), 0)
