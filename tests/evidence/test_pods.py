import numpy as np

from calibration import between_pods, loads, pod
from specrelease_api.blocks import Block, Pair
from specrelease_api.canary import Gate
from specrelease_evidence.pods import join
from tests.api.samples import block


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


def test_pods_that_differ_by_chance_are_seldom_taken_for_a_gain_or_a_loss():
    rng = np.random.default_rng(0)
    load = loads.steady(rng, days=1)
    idle, good = (pod.with_gain(pod.flat, gain, load) for gain in (0, 30))
    between, same = zip(*between_pods.canaries(idle, load, 0.02, 1, 60, rng), strict=True)
    wrong = [sum(it.promoted or it.disabled for it in endings) for endings in (between, same)]
    assert wrong[0] <= 4 and wrong[1] >= 12
    assert all(it.promoted for it, _ in between_pods.canaries(good, load, 0.02, 1, 10, rng))
