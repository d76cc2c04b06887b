import numpy as np
import pytest

from specrelease_api.blocks import Block, Pair, bucket_of
from specrelease_api.canary import Gate
from specrelease_api.status import Verdict
from specrelease_evidence import intervals
from specrelease_evidence.gate import due_look, judge
from tests.api.samples import pairs


def noisy_pairs(rng, count, gain):
    """Load that drifts from pair to pair, and speed that wobbles from block to block."""

    def block(rate, seconds):
        rate *= rng.lognormal(0, 0.1)
        tpot = {bucket_of(1 / rate): 100}
        return Block(tokens=round(rate * seconds), request_seconds=seconds, tpot=tpot)

    loads = rng.lognormal(4, 0.5, count)
    return [
        Pair(ended_at=0, speculative=block(50 * (1 + gain), load), baseline=block(50, load))
        for load in loads
    ]


def is_promoted(evidence, gate):
    for size in gate.looks:
        gain = intervals.gain(evidence[:size], gate.alpha)
        if gain.lower > gate.min_gain_percent or gain.upper < 0:
            return gain.lower > gate.min_gain_percent
    return False


@pytest.mark.parametrize(("gain", "least", "most"), [(0, 0, 0.01), (0.05, 0, 0.07), (0.2, 0.95, 1)])
def test_candidates_are_promoted_at_about_the_stated_rates(gain, least, most):
    rng, gate = np.random.default_rng(0), Gate()
    rate = np.mean([is_promoted(noisy_pairs(rng, 80, gain), gate) for _ in range(300)])
    assert least <= rate <= most


def test_the_gain_is_a_ratio_of_sums():
    def pair(fast, seconds):
        return Pair(
            ended_at=0,
            speculative=Block(tokens=fast * seconds, request_seconds=seconds),
            baseline=Block(tokens=10 * seconds, request_seconds=seconds),
        )

    # Nine near-idle pairs at +100% barely outweigh one busy pair at 0%.
    evidence = [pair(20, 1)] * 9 + [pair(10, 891)]
    assert intervals.gain(evidence, alpha=0.01).estimate == pytest.approx(1)


def test_a_failure_gives_the_bound_that_crossed_its_threshold():
    judgement = judge(pairs(10, gain=-0.3), Gate())
    assert judgement.look.gain.estimate == pytest.approx(-30, abs=0.1)
    assert (judgement.harm.observed_value, judgement.harm.threshold) == (
        judgement.look.gain.upper,
        0,
    )


def test_empty_blocks_are_never_a_verdict():
    empty = [Pair(ended_at=0, speculative=Block(), baseline=Block())] * 10
    assert judge(empty, Gate()).look.verdict is Verdict.UNAVAILABLE


def test_a_tail_with_too_few_samples_is_no_pass():
    look = judge(pairs(10, gain=0.5), Gate(tail_quantile=0.999)).look
    assert (look.verdict, look.tail) == (Verdict.UNAVAILABLE, None)


def test_a_tail_that_may_be_too_high_is_no_pass_and_no_failure():
    evidence = pairs(8, gain=0.5) + pairs(2, gain=0.5, tpot=0.029)
    assert judge(evidence, Gate(tail_quantile=0.9)).look.verdict is Verdict.INSUFFICIENT


@pytest.mark.parametrize(
    ("gathered", "judged", "look"),
    [(9, 0, None), (10, 0, 10), (45, 0, 10), (45, 10, 20), (99, 80, None)],
)
def test_looks_are_taken_in_order_and_once(gathered, judged, look):
    assert due_look(Gate(), gathered, judged) == look
