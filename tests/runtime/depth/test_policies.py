import random
from collections import Counter

from specrelease_runtime.depth.policies import Adaptive, Observation
from specrelease_runtime.depth.profile import Point


def simulate(policy, batch, acceptance, row_cost, rounds=1000, steady=True):
    """The share of the later rounds at each depth, where a round costs 1 plus its extra rows."""
    chance, depths = random.Random(0), []
    for _ in range(rounds):
        depth = policy.choose(batch)
        outcomes = tuple(
            (depth, next((it for it in range(depth) if chance.random() > acceptance), depth))
            for _ in range(batch if depth else 0)
        )
        seconds = (1 + row_cost * batch * depth) * chance.uniform(0.9, 1.1)
        policy.observe(Observation(batch, depth, steady, outcomes), seconds)
        depths.append(depth)
    return Counter({k: 2 * n / rounds for k, n in Counter(depths[rounds // 2 :]).items()})


def test_cheap_drafts_that_are_accepted_go_deep():
    shares = simulate(Adaptive(5), batch=1, acceptance=0.9, row_cost=0.03)
    assert shares[4] + shares[5] > 0.9


def test_a_batch_at_which_speculation_loses_stays_at_zero_but_for_probes():
    policy = Adaptive(5)
    assert simulate(policy, batch=1, acceptance=0.7, row_cost=0.05)[0] < 0.1
    assert 0.9 < simulate(policy, batch=32, acceptance=0.7, row_cost=0.05)[0] < 1


def test_probing_a_dear_proposer_costs_little():
    shares = simulate(Adaptive(5), batch=1, acceptance=0.7, row_cost=3, rounds=8000)
    assert 1 < sum(share * (1 + 3 * depth) for depth, share in shares.items()) < 1.07


def test_probes_notice_when_the_traffic_changes():
    policy = Adaptive(5)
    assert simulate(policy, batch=4, acceptance=0.05, row_cost=0.06)[0] > 0.9
    assert simulate(policy, batch=4, acceptance=0.9, row_cost=0.06)[0] < 0.1
    assert simulate(policy, batch=4, acceptance=0.05, row_cost=0.06)[0] > 0.9


def test_with_no_measurement_the_depth_is_zero():
    assert simulate(Adaptive(5), batch=1, acceptance=1, row_cost=0, steady=False) == {0: 1}


def test_a_profile_lets_the_first_round_speculate_within_the_maximum():
    policy = Adaptive(3)
    policy.seed([Point(1, 0, 1.0), Point(1, 3, 1.1), Point(1, 8, 0.1)])
    assert (policy.choose(1), policy.choose(2)) == (3, 0)
