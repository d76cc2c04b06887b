import numpy as np
import pytest

from specrelease_evidence.evaluation.inference import (
    holm,
    paired_bootstrap,
    pooled_quantile,
    ratio_of_sums,
    spend,
    tail_effect,
)


def test_holm_steps_down_and_keeps_the_order():
    assert holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


@pytest.mark.parametrize(
    ("spending", "first"), [("obrien-fleming", 0.001525), ("pocock", 0.015503)]
)
def test_the_looks_share_alpha_and_spend_no_more(spending, first):
    assert spend(0.025, [10, 20], spending) == pytest.approx([first, 0.025 - first], abs=1e-6)
    assert spend(0.025, [20], spending) == pytest.approx([0.025])


def test_a_block_drawn_twice_counts_twice_in_a_quantile():
    median = pooled_quantile([[1, 2], [], [3, 4, 5]], 0.5)
    np.testing.assert_equal(median(np.array([[1, 1, 1], [2, 0, 1], [0, 3, 0]])), [3, 2, np.nan])


def test_intervals_cover_the_truth_on_ten_blocks_that_share_their_load():
    random, held = np.random.default_rng(0), []
    for _ in range(1000):
        tokens, load = random.lognormal(0, 0.4, (2, 10))
        ours, theirs = (tokens * load * random.lognormal(0, 0.1, 10) / it for it in (1.2, 1))
        effect = paired_bootstrap(ratio_of_sums(tokens, ours), ratio_of_sums(tokens, theirs), 10)
        lower, upper = effect.interval(0.025)
        held.append(lower < 20 < upper)
    assert 0.92 < np.mean(held) < 0.97


def test_a_tail_that_one_block_sets_is_as_uncertain_as_one_block():
    noise = np.random.default_rng(0).lognormal(0, 0.2, 20)
    baseline = [[1.0] * 12] * 19 + [[9.0] * 12]
    candidate = [[it] * 12 for it in noise[:19]] + [[9.0] * 12]
    expected = np.log([*noise[:19], 1]).std(ddof=1)
    assert tail_effect(candidate, baseline, 0.99).error == pytest.approx(expected)
