"""A small seeded run of `make calibrate`, whose limits allow for its size."""

from dataclasses import replace

import numpy as np
import pytest

from hack.calibration import between_pods, between_revisions, loads, pod, trials
from specrelease_api.canary import Gate

CANARIES = 60


@pytest.fixture(scope="module")
def tapes():
    rng = np.random.default_rng(0)
    return {make.__name__: make(rng, 1) for make in (loads.steady, loads.bursty, loads.drifting)}


def run(model, load, latest_start=loads.DAY, count=CANARIES, **more):
    rng = np.random.default_rng(1)
    return trials.canaries(model, load, Gate(), rng, rng.uniform(0, latest_start, count), **more)


def test_the_simulated_pod_is_the_queue_that_theory_describes(tapes):
    """A request's rounds take fixed + each * batch, stretched by the share spent on prompts."""
    load, model = tapes["steady"], pod.Model()
    prompt, output = load.tape[:, 1:3].mean(axis=0) * loads.REQUESTS_A_SECOND
    free = 1 - prompt * model.prefill - output * model.each
    expected = free / (model.fixed + model.each)
    assert pod.Pod(model, load, 0, seed=2**61).goodput(False) == pytest.approx(expected, rel=0.02)


def test_a_good_candidate_is_promoted_and_its_gain_is_measured_truly(tapes):
    endings = run(pod.with_gain(pod.adaptive, 20, tapes["steady"]), tapes["steady"])
    assert np.mean([ending.promoted for ending in endings]) >= 0.9
    assert np.mean([ending.first_estimate for ending in endings]) == pytest.approx(20, abs=2)


def test_a_large_gain_under_bursts_is_not_overstated(tapes):
    endings = run(pod.with_gain(pod.flat, 200, tapes["bursty"]), tapes["bursty"])
    assert np.median([ending.gain.estimate for ending in endings]) == pytest.approx(200, abs=20)


def test_under_bursts_a_threshold_promotes_on_luck_and_the_gate_does_not(tapes):
    endings = run(pod.with_gain(pod.flat, 0, tapes["bursty"]), tapes["bursty"])
    assert sum(ending.promoted for ending in endings) <= 1
    assert sum(ending.first_estimate > 5 for ending in endings) > CANARIES / 8


def test_a_gain_in_the_quietest_hour_does_not_promote_what_harms_at_peak(tapes):
    model = pod.fading(1.4, row_cost=4)
    assert pod.true_gain(model, tapes["drifting"]) < 0
    endings = run(model, tapes["drifting"], latest_start=3600, count=10)
    assert all(ending.first_estimate > 5 and not ending.promoted for ending in endings)


@pytest.mark.parametrize("is_first", [False, True])
def test_a_gain_at_the_margin_over_the_day_is_not_promoted_in_a_quiet_hour(tapes, is_first):
    model = pod.with_gain(pod.adaptive, 5, tapes["drifting"])
    endings = run(model, tapes["drifting"], latest_start=3600, is_first_release=is_first)
    assert np.mean([ending.first_estimate > 5 for ending in endings]) >= 0.9
    assert np.mean([ending.promoted for ending in endings]) <= 0.05


@pytest.mark.parametrize(
    ("model", "verdict"),
    [
        (between_revisions.SERVING, "Pass"),
        (pod.slowed(between_revisions.SERVING, 0.5), "Pass"),
        (pod.flat(2.2), "Fail"),
        (replace(between_revisions.SERVING, batch_cap=4), "Fail"),
    ],
)
def test_beside_the_serving_revision_a_clear_case_is_decided_within_the_hour(tapes, model, verdict):
    endings = between_revisions.canaries(model, tapes["steady"], 1, 10, np.random.default_rng(3))
    assert all(found == verdict and seconds < 3600 for found, seconds in endings)


def test_a_month_of_holdback_spares_no_loss_and_catches_a_real_one_within_the_hour(tapes):
    load, rng = tapes["steady"], np.random.default_rng(2)
    idle, harmful = (
        trials.holdback_pool(pod.with_gain(pod.flat, gain, load), load, rng, 2000)
        for gain in (0, -20)
    )
    turn = 20 * loads.DAY
    delays = trials.holdbacks((idle, harmful), turn, load, rng, 200)[0] - turn
    assert (delays < 0).mean() <= 0.02
    assert np.median(delays) < 3600


def test_the_holdback_catches_a_loss_that_most_pairs_do_not_show():
    rng = np.random.default_rng(2)
    load = loads.tenants(rng, 1)
    pool = trials.holdback_pool(pod.with_gain(pod.fading, -20, load), load, rng, 2000)
    assert np.nanmedian(pool[:, 0]) > 0
    assert np.median(trials.holdbacks((pool, pool), 0, load, rng, 20)[0]) < loads.DAY


def test_a_trace_keeps_its_bursts_at_the_pods_mean_rate(tmp_path):
    times = [minute * 60 + tick / 10 for minute in range(5) for tick in range(60)]
    (path := tmp_path / "trace.csv").write_text("\n".join(["time", *map(str, times)]))
    load = loads.traced(np.random.default_rng(0), 1, path)
    assert len(load.tape) / load.seconds == pytest.approx(loads.REQUESTS_A_SECOND, rel=0.01)
    assert load.tape[:, 0].max() > 30


def test_pods_that_differ_by_chance_are_seldom_taken_for_a_gain_or_a_loss():
    rng = np.random.default_rng(0)
    load = loads.steady(rng, days=1)
    idle, good = (pod.with_gain(pod.flat, gain, load) for gain in (0, 40))
    between, same = zip(*between_pods.canaries(idle, load, 0.02, 1, 60, rng), strict=True)
    wrong = [sum(it.promoted or it.disabled for it in endings) for endings in (between, same)]
    assert wrong[0] <= 4 and wrong[1] >= 12
    assert all(it.promoted for it, _ in between_pods.canaries(good, load, 0.02, 1, 10, rng))
