import math
import random

import pytest

from specrelease_api.blocks import Block, Day, Pair, PodDemand, level_of
from specrelease_api.canary import Gate
from specrelease_evidence import goodput
from specrelease_evidence.gate import judge
from specrelease_evidence.table import Table
from tests.api.samples import block, pairs


def demand(*batches, knock_on=1.0):
    weights = {level_of(batch): knock_on * batch for batch in batches}
    return PodDemand(request_seconds=sum(batches), weights=weights)


def table(ratios, count=40, knock_on=1.0):
    """`ratios` by batch. Each block meets each batch for a very different time."""
    chance = random.Random(0)

    def arm(speculative):
        by_level = {}
        for batch, ratio in ratios.items():
            seconds = batch * chance.expovariate(1)
            rate = (ratio if speculative else 1) * chance.gauss(1, 0.01) / (0.01 + 0.001 * batch)
            by_level[level_of(batch)] = rate * seconds, seconds
        tokens, seconds = map(sum, zip(*by_level.values(), strict=True))
        return block(50).replace(tokens=round(tokens), request_seconds=seconds, by_level=by_level)

    load = demand(*ratios, knock_on=knock_on)
    return Table.of(
        [Pair(ended_at=0, speculative=arm(1), baseline=arm(0), demand=load) for _ in range(count)]
    )


def test_unequal_load_adds_no_noise():
    gain = goodput.gain(table({2: 1.2, 8: 1.2, 32: 1.2}), 0.01)
    assert 19 < gain.lower < 20 < gain.upper < 21


def test_a_faster_pod_gains_again_from_its_smaller_batch():
    gain = goodput.gain(table({8: 1.2}, knock_on=1.5), 0.01)
    assert gain.estimate == pytest.approx(30, abs=1)


def test_a_pair_s_own_gain_is_that_of_a_queue_however_large():
    """A server that is a third busy, made three times as fast, is a ninth busy."""
    ratios = goodput.log_ratios(table({8: 3.0}, knock_on=1.5))
    assert math.exp(ratios.mean()) == pytest.approx(3 * (8 / 9) / (2 / 3), rel=0.01)


def test_the_smaller_batches_of_a_faster_pod_raise_the_estimate_and_not_the_lower_bound():
    measured = table({2: 3.0, 3: 3.0, 8: 1.5})
    gain = goodput.gain(measured, 0.01, demand(8))
    assert 45 < gain.lower < 52 and 55 < gain.estimate < gain.upper


def test_the_curve_shows_where_speculation_stops_paying():
    curve = goodput.curve(table({2: 1.5, 8: 1.1, 32: 0.8}))
    assert {it.batch: round(it.gain.estimate) for it in curve} == {2: 50, 8: 10, 32: -20}


@pytest.mark.parametrize(
    ("measured", "of_the_day", "verdict", "awaits"),
    [
        ({2: 1.5}, (2,), "Pass", False),
        ({2: 1.5}, (2, 32), "Insufficient", True),
        ({2: 1.5, 4: 1.0}, (4,), "Insufficient", False),
        ({2: 1.5, 32: 1.2}, (2, 32), "Pass", False),
    ],
)
def test_a_gain_must_hold_under_the_last_day_s_load(measured, of_the_day, verdict, awaits):
    assert judge(table(measured), Gate()).look.verdict == "Pass"
    day = Day(demand=demand(*of_the_day), peak=max(of_the_day))
    look = judge(table(measured), Gate(), day).look
    assert (look.verdict, look.awaited is not None) == (verdict, awaits)
    assert ("last day" in look.message) == (verdict != "Pass")


def test_no_gain_is_proof_for_a_day_that_was_nearly_all_at_other_batch_sizes():
    look = judge(table({2: 4.0}), Gate(), Day(demand=demand(2, 16), peak=16)).look
    assert look.day.lower > 5 and look.verdict == "Insufficient" and look.awaited
    assert "89% of the last day's load was at batch sizes not yet measured" in look.message


def test_a_pair_whose_arms_never_met_the_same_batch_says_nothing_by_itself():
    apart = [Block(by_level={level: (10, 1)}) for level in (0, 3)]
    pair = Pair(ended_at=0, speculative=apart[0], baseline=apart[1], demand=demand(1, 2))
    assert math.isnan(goodput.log_ratios(Table.of([pair]))[0])
    assert goodput.gain(Table.of([pair] * 10), 0.01) is None


def test_pairs_that_know_no_levels_are_not_held_to_a_day():
    day = Day(demand=demand(2, 32), peak=32)
    assert judge(Table.of(pairs(20, gain=0.5)), Gate(), day).look.verdict == "Pass"
