"""Blocks and the meter, driven by a simulated pod whose true speeds are known."""

import itertools
import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specrelease_api.blocks import level_of, seconds_of
from specrelease_api.control import Grant, Mode
from specrelease_api.outcomes import RequestOutcome
from specrelease_pod.governor.exposure import Exposure
from specrelease_pod.governor.requests import RequestRecord
from specrelease_pod.permit import PermitMode
from specrelease_pod.records import Arrival, Departure, RequestTokens, RoundRecord

MAX_DEPTH = 4
PLAIN_ROUND = 0.02
FUNDED = Grant(mode=Mode.BLOCKS, trial="a", allowance=10**9, block_seconds=1, block_decode_times=0)


class SimulatedPod:
    """Closed-loop streams. A speculative round commits 3 tokens on average."""

    def __init__(
        self, grant=FUNDED, speculative_round=0.03, streams=2, length=60, seed=0, **options
    ):
        self.chance = random.Random(seed)
        self.exposure = Exposure(lambda: self.chance.random() < 0.5, lambda now: now, **options)
        self.exposure.regrant(grant)
        self.speculative_round, self.streams, self.length = speculative_round, streams, length
        self.now, self.ids, self.open, self.permits = 0.0, itertools.count(), {}, []

    def run(self, seconds, enabled=True):
        until = self.now + seconds
        while self.now < until:
            self.round(enabled)
        return self.exposure.trial.pop_pairs()

    def round(self, enabled=True):
        while len(self.open) < self.streams:
            self.open[id_ := next(self.ids)] = 0
            self.exposure.requests.arrive(Arrival(id_, self.now))
        permit = self.exposure.permit(self.now, len(self.open), (MAX_DEPTH,), enabled=enabled)
        start, mode = self.now, permit.mode
        self.now += self.speculative_round if mode is PermitMode.ON else PLAIN_ROUND
        self.permits.append(mode)
        if self.open:
            requests = tuple(self._decode(id_, mode) for id_ in self.open)
            self.exposure.record_round(RoundRecord(permit.id, mode, start, self.now, requests))
        for id_ in [id_ for id_, tokens in self.open.items() if tokens >= self.length]:
            del self.open[id_]
            arrived = self.exposure.requests.depart(Departure(id_, self.now)).arrived
            self.exposure.record_request(RequestRecord(RequestOutcome.SERVED, arrived, self.now))
        return mode

    def _decode(self, id_, mode):
        speculates = mode is PermitMode.ON and self.open[id_]
        count = self.chance.randint(1, MAX_DEPTH + 1) if speculates else 1
        self.open[id_] += count
        return RequestTokens(id_, count)


def goodput(blocks):
    return sum(it.tokens for it in blocks) / sum(it.request_seconds for it in blocks)


@pytest.mark.parametrize("speculative_round", [0.03, 0.06, 0.33])
def test_the_measured_gain_is_the_true_one_however_long_a_speculative_round_is(speculative_round):
    pairs = SimulatedPod(speculative_round=speculative_round).run(1000)
    ratio = goodput([it.speculative for it in pairs]) / goodput([it.baseline for it in pairs])
    assert ratio == pytest.approx(3 * PLAIN_ROUND / speculative_round, rel=0.03)


def test_either_arm_comes_first_about_as_often():
    pod, speculative_first = SimulatedPod(), []
    while len(speculative_first) < 200:
        permit = pod.round()
        if pod.exposure.trial.pop_pairs():
            speculative_first.append(permit is PermitMode.ON)
    assert 70 < sum(speculative_first) < 130


def test_a_block_measures_only_what_follows_its_washout():
    baseline = SimulatedPod(streams=1, length=10**6).run(10)[0].baseline
    assert baseline.seconds == pytest.approx(0.8, abs=0.03)
    assert baseline.request_seconds == pytest.approx(baseline.seconds)
    assert baseline.tokens == round(baseline.seconds / PLAIN_ROUND)
    ((bucket, windows),) = baseline.tpot.items()
    assert (seconds_of(bucket), windows) == (pytest.approx(PLAIN_ROUND, 0.02), baseline.tokens // 8)


def test_first_tokens_count_towards_ttft_and_not_towards_goodput():
    blocks = [pair.baseline for pair in SimulatedPod(length=5).run(20)]
    first_tokens = sum(sum(block.ttft.values()) for block in blocks)
    assert goodput(blocks) == pytest.approx(1 / PLAIN_ROUND)
    assert sum(block.tokens for block in blocks) == pytest.approx(4 * first_tokens, rel=0.1)
    assert sum(block.requests for block in blocks) == pytest.approx(first_tokens, rel=0.1)


def test_long_requests_make_longer_blocks():
    pod = SimulatedPod(FUNDED.replace(block_decode_times=10), length=101)
    pod.run(10, enabled=False)
    assert pod.run(45)[0].baseline.seconds == pytest.approx(0.8 * 2 * 3, rel=0.02)


@pytest.mark.parametrize(
    ("block", "speedup", "slices", "each"),
    [(2, 1, 1, 2), (30, 1, 3, 3), (100, 1, 3, 10), (30, 2, 2, 3), (30, 4, 1, 3)],
)
def test_a_long_block_is_a_few_slices_and_fewer_if_they_output_more(block, speedup, slices, each):
    pod = SimulatedPod(FUNDED.replace(block_seconds=block), 3 * PLAIN_ROUND / speedup)
    (pair,) = pod.run(2 * slices * each + 1)
    assert pair.baseline.seconds == pytest.approx(0.8 * slices * each, rel=0.03)
    assert pair.baseline.by_level.keys() <= {0, level_of(2)}
    assert pair.demand.request_seconds == pytest.approx(2 * 2 * slices * each, rel=0.05)


def test_a_proposer_that_needs_unbroken_text_gets_whole_blocks():
    pod = SimulatedPod(FUNDED.replace(block_seconds=30), is_sliced=False)
    assert pod.run(61)[0].baseline.seconds == pytest.approx(24, rel=0.01)
    assert sum(a is not b for a, b in itertools.pairwise(pod.permits)) <= 3


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 600), st.integers(0, 12)), max_size=12), st.integers(0, 9))
def test_the_allowance_is_never_passed_however_the_load_jumps(steps, seed):
    pod, allowance = SimulatedPod(FUNDED.replace(allowance=0), seed=seed), 0
    for more, pod.streams in steps:
        allowance += more
        pod.exposure.regrant(FUNDED.replace(allowance=allowance))
        pod.run(0.7)
        assert pod.exposure.trial.meter.speculated_tokens <= allowance


def test_an_allowance_too_small_for_a_block_is_left_unspent():
    pod = SimulatedPod(FUNDED.replace(allowance=150))
    assert (pod.run(30), pod.exposure.trial.meter.speculated_tokens) == ([], 0)


@pytest.mark.parametrize("speculative_round", [0.02, 0.3])
def test_topping_up_by_a_share_spends_that_share_on_whole_pairs(speculative_round):
    pod, pairs = SimulatedPod(FUNDED.replace(allowance=0), speculative_round), []
    for _ in range(600):
        pod.exposure.regrant(FUNDED.replace(allowance=pod.exposure.trial.meter.tokens // 10))
        pairs += pod.run(1)
    meter = pod.exposure.trial.meter
    assert 0.09 < meter.speculated_tokens / meter.tokens <= 0.1
    in_pairs = sum(it.speculative.tokens / it.speculative.seconds for it in pairs)
    assert in_pairs > 0.75 * meter.speculated_tokens


def test_a_light_load_that_comes_in_bursts_is_still_funded():
    pod, pairs = SimulatedPod(FUNDED.replace(allowance=0, block_seconds=30), length=20), []
    for _ in range(2000):
        pod.exposure.regrant(
            FUNDED.replace(allowance=pod.exposure.trial.meter.tokens // 4, block_seconds=30)
        )
        pod.streams = 1
        pod.round()
        pod.streams = 0
        pairs += pod.run(3)
    assert len(pairs) > 30


@pytest.mark.parametrize("cut", ["allowance", "rung", "trial", "mode", "silence"])
def test_a_pair_that_is_cut_short_is_discarded(cut):
    pod = SimulatedPod(length=5)
    pod.chance.random = lambda: 0.9
    assert pod.run(1.1) == []
    assert pod.round() is PermitMode.ON
    match cut:
        case "allowance":
            pod.exposure.regrant(FUNDED.replace(allowance=0))
        case "trial":
            pod.exposure.regrant(FUNDED.replace(trial="b"))
        case "mode":
            pod.exposure.regrant(FUNDED.replace(mode=Mode.OFF))
        case "silence":
            pod.streams = 0
    pod.round(enabled=cut != "rung")
    pod.exposure.regrant(FUNDED.replace(trial=pod.exposure.trial.meter.trial))
    assert pod.run(1.5) == []


@pytest.mark.parametrize("mode", list(Mode))
@pytest.mark.parametrize("enabled", [True, False])
def test_the_meter_counts_under_every_mode_and_rung_until_a_new_trial(mode, enabled):
    pod = SimulatedPod(FUNDED.replace(mode=mode))
    pod.run(5, enabled)
    meter = pod.exposure.trial.meter
    assert meter.tokens > 0
    assert bool(meter.speculated_tokens) == (enabled and mode in (Mode.BLOCKS, Mode.ON))
    assert (PermitMode.SHADOW in pod.permits) == (enabled and mode is Mode.SHADOW)
    pod.exposure.regrant(Grant(trial="b"))
    assert (pod.exposure.trial.meter.trial, pod.exposure.trial.meter.tokens) == ("b", 0)


@pytest.mark.parametrize("coin", [0.1, 0.9])
def test_a_burst_that_outruns_the_funds_shortens_both_blocks_alike(coin):
    pod = SimulatedPod(FUNDED.replace(allowance=0), speculative_round=0.06, length=10**6)
    pod.run(2)
    pod.chance.random = lambda: coin
    pod.exposure.regrant(FUNDED.replace(allowance=400))
    pod.round()
    pod.streams = 12
    (pair,) = pod.run(3)
    assert pair.speculative.seconds == pytest.approx(pair.baseline.seconds, abs=0.15)
    assert pair.baseline.seconds < 0.6


def test_pairs_wait_for_the_load_that_the_grant_asks_for():
    pod = SimulatedPod(FUNDED.replace(least_concurrency=4), streams=3)
    assert (pod.run(10), PermitMode.ON in pod.permits) == ([], False)
    pod.streams = 6
    assert pod.run(0.2) == [] and PermitMode.ON not in pod.permits, "a spike is not load"
    assert pod.run(10)


@pytest.mark.parametrize("percent", [0, 10, 25])
def test_a_holdback_takes_its_share_of_the_time_and_measures_the_true_gain(percent):
    pod = SimulatedPod(FUNDED.replace(mode=Mode.ON, allowance=0, holdback_percent=percent))
    pairs = pod.run(200)
    assert pod.permits.count(PermitMode.OFF) * PLAIN_ROUND == pytest.approx(2 * percent, rel=0.2)
    assert len(pairs) == pytest.approx(2 * percent, rel=0.2)
    assert all(pair.holdback for pair in pairs)
    if pairs:
        ratio = goodput([it.speculative for it in pairs]) / goodput([it.baseline for it in pairs])
        assert ratio == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize(("mode", "rate"), [(Mode.OFF, 50), (Mode.BLOCKS, 100), (Mode.ON, 100)])
def test_a_timed_pod_reports_the_pace_at_which_it_would_serve(mode, rate):
    pod = SimulatedPod(FUNDED.replace(mode=mode), streams=4, length=600)
    assert pod.exposure.trial.meter.paces is None
    pod.exposure.regrant(FUNDED.replace(mode=mode, timed=True))
    pod.run(60)
    pace = max(pod.exposure.trial.meter.paces, key=lambda pace: pace.goodput.count)
    assert (pace.level, math.exp(pace.goodput.mean)) == (level_of(4), pytest.approx(rate, 0.05))
    pod.exposure.regrant(Grant(trial="b", timed=True))
    assert pod.exposure.trial.meter.paces == ()
