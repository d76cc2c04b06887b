import random
import statistics

import pytest

from specrelease_pod.depth.acceptance import Acceptance, segment_of

GREEDY, SAMPLED = segment_of(1, 0.6, 0, 100), segment_of(1, 0.6, 1.0, 100)


def lengths(truth, count, seed=0):
    coin = random.Random(seed)
    misses = ([at for at, rate in enumerate(truth) if coin.random() > rate] for _ in range(count))
    return [min(it, default=len(truth)) for it in misses]


def teach(acceptance, segment, truth, count, now=0.0):
    depth = len(truth)
    acceptance.observe([(segment, depth, depth, depth, it) for it in lengths(truth, count)], now)
    return acceptance


def test_each_depth_is_judged_only_by_the_proposals_that_reached_it():
    acceptance = teach(Acceptance(3), GREEDY, [0.3, 0.9, 0.6], 5000)
    assert acceptance.posterior(GREEDY).rates == pytest.approx([0.3, 0.9, 0.6], abs=0.03)
    assert acceptance.reached == [5000, *acceptance.accepted[:2]]


def test_a_depth_that_was_never_asked_for_is_not_taken_for_a_poor_one():
    posterior = teach(Acceptance(3), GREEDY, [1.0], 500).posterior(GREEDY)
    assert posterior.survival == pytest.approx([1, 1, 1], abs=0.02)


def test_the_distribution_of_accepted_length_and_its_variance_are_those_of_the_traffic():
    truth = [0.8, 0.5, 0.9]
    posterior = teach(Acceptance(3), GREEDY, truth, 20000).posterior(GREEDY)
    assert posterior.lengths(3) == pytest.approx([0.2, 0.4, 0.04, 0.36], abs=0.01)
    tokens = [length + 1 for length in lengths(truth, 20000, seed=1)]
    expected = statistics.mean(tokens), statistics.variance(tokens)
    assert posterior.tokens(3) == pytest.approx(expected, abs=0.04)


def test_a_sparse_segment_falls_back_on_its_parent_until_it_has_evidence_of_its_own():
    acceptance = teach(Acceptance(1), GREEDY, [0.9], 1000)
    assert acceptance.posterior(SAMPLED).rates[0] == pytest.approx(0.9, abs=0.03)
    teach(acceptance, SAMPLED, [0.2], 200)
    rates = [acceptance.posterior(it).rates[0] for it in (GREEDY, SAMPLED)]
    assert rates == pytest.approx([0.9, 0.2], abs=0.06)


def test_the_lower_bound_tightens_with_evidence_and_loosens_with_age():
    def doubt(acceptance):
        posterior = acceptance.posterior(GREEDY)
        return posterior.survival[0] - posterior.lower[0]

    acceptance = teach(Acceptance(1), GREEDY, [0.5], 400)
    fresh = doubt(acceptance)
    assert 0 < 3 * fresh < doubt(teach(Acceptance(1), GREEDY, [0.5], 10))
    assert doubt(teach(acceptance, SAMPLED, [0.5], 1, now=600)) > 3 * fresh


def test_new_evidence_outweighs_any_amount_of_old():
    acceptance = Acceptance(1)
    for rate, batches in ((0.95, 200), (0.1, 20)):
        for _ in range(batches):
            teach(acceptance, GREEDY, [rate], 50)
    assert acceptance.posterior(GREEDY).rates[0] < 0.2


def test_a_draft_that_was_never_made_lowers_the_supply_and_not_the_acceptance():
    acceptance = Acceptance(2)
    acceptance.observe([(GREEDY, 2, 0, 0, 0), (GREEDY, 2, 1, 1, 1)] * 100, 0.0)
    assert acceptance.supply() == {GREEDY: [0.5, 0.0]}
    assert acceptance.posterior(GREEDY).rates[0] > 0.99


def test_acceptance_is_told_apart_by_sampler_and_context():
    acceptance = Acceptance(2)
    greedy, copying, hot = segment_of(0, 0, 0, 9), segment_of(2, 1, 0, 9), segment_of(0, 0, 1, 999)
    acceptance.observe([(greedy, 2, 2, 2, 0), (copying, 2, 2, 2, 2), (hot, 2, 2, 2, 0)], now=1)
    assert acceptance.by_traffic() == {("greedy", "short"): 0.5, ("hot", "medium"): 0}
