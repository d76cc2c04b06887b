import numpy as np
import pytest

from specrelease_api.blocks import Block, Pair
from specrelease_api.canary import Gate
from specrelease_evidence.pods import at_load, join, judge
from specrelease_evidence.table import Table
from tests.api.samples import block, pairs


def ours(end, **options):
    return Pair(ended_at=end, speculative=block(80, **options), baseline=Block())


def theirs(end, **options):
    return Pair(ended_at=end, speculative=Block(), baseline=block(50, **options))


def test_only_a_stretch_that_both_kinds_of_pod_ran_makes_a_pair():
    (pair,) = join(
        [theirs(30), ours(60), theirs(60), theirs(60), ours(90)], Gate(block_decode_times=1)
    )
    assert (pair.ended_at, pair.speculative) == (60, block(80))
    assert (pair.baseline.seconds, pair.baseline.tokens) == (60, 3000)
    assert sum(pair.baseline.tpot.values()) == 200


def test_stretches_are_merged_until_they_outlast_the_requests():
    halves = [half(30 * n, load=4) for n in range(5) for half in (ours, theirs)]  # 6 s a request.
    assert [pair.speculative.seconds for pair in join(halves, Gate())] == [60, 60]


@pytest.mark.parametrize(
    ("harm", "reasons"),
    [
        ({}, []),
        ({"tpot": 0.034}, []),
        ({"errors": 6}, ["ErrorRateAboveMargin"]),
        ({"tpot": 0.1}, ["TailLatencyAboveMargin"]),
        ({"refused": 10}, ["RefusalRateAboveMargin"]),
        ({"abandoned": 10}, ["HangUpRateAboveMargin"]),
    ],
)
def test_a_loss_that_the_spread_of_pods_excuses_hides_no_other_harm(harm, reasons):
    judgement = judge(Table.of(pairs(20, gain=-0.03, noise=0.002, **harm)), Gate())
    assert [it.reason_code for it in judgement.harms] == reasons
    assert judgement.look.verdict == ("Fail" if reasons else "Insufficient")


def test_bad_requests_that_one_pod_gets_on_top_of_its_share_are_no_harm():
    look = judge(Table.of(pairs(20, gain=0.5, requests=60, refused=40)), Gate()).look
    assert look.verdict == "Insufficient" and "keeps its connection" in look.message


def test_a_stretch_in_which_one_arm_ended_nothing_is_not_thrown_away():
    halves = [ours(30, requests=0), theirs(30), ours(60), theirs(60)]
    (pair,) = join(halves, Gate(block_decode_times=1))
    assert (pair.speculative.seconds, pair.baseline.requests) == (60, 40)


def test_choosing_pairs_by_their_load_makes_no_gain_out_of_none():
    def arm(load):
        return block(1 / (0.01 + 0.001 * load), load=load)

    drawn = np.random.default_rng(0).gamma(8, 1, (4000, 2)).tolist()
    even = [Pair(ended_at=0, speculative=arm(a), baseline=arm(b)) for a, b in drawn]
    chosen = at_load(even, 10)
    assert 0 < len(chosen) < len(even) / 2
    assert abs(judge(Table.of(chosen), Gate()).look.gain.estimate) < 2
