import json
from itertools import pairwise

import pytest

from specrelease_pod.depth.adaptive import Adaptive
from specrelease_pod.depth.decision import Demand, Why
from specrelease_pod.depth.profile import Point
from tests.pod.depth.simulation import DEEPEST, Machine, adaptive, simulate

INDEX, MODEL = Machine(draft=0.00001), Machine(draft=0.002)


def best_fixed(machine, batch, rate):
    tokens = [sum(rate**at for at in range(depth + 1)) for depth in range(DEEPEST + 1)]
    return max(batch * it / machine.seconds(batch * (k + 1), k) for k, it in enumerate(tokens))


@pytest.mark.parametrize("machine", [INDEX, MODEL])
@pytest.mark.parametrize("batch", [1, 6, 32])
@pytest.mark.parametrize("rate", [0.1, 0.6, 0.9])
def test_goodput_is_close_to_that_of_the_best_fixed_depth(machine, batch, rate):
    run = simulate(adaptive(machine), machine, batch, [rate], rounds=4000 // batch + 400)
    assert run.goodput > 0.96 * best_fixed(machine, batch, rate)


def test_rows_go_to_the_proposals_that_are_likely_to_be_right():
    run = simulate(adaptive(INDEX), INDEX, 16, [0.1, 0.95], rounds=500)
    assert run.drafts[0] < 0.02 * run.drafts[1]


def test_when_speculation_loses_the_proposer_is_not_even_asked():
    policy = adaptive(MODEL)
    assert simulate(policy, MODEL, 1, [0.55]).share(0) < 0.1
    assert 0.9 < simulate(policy, MODEL, 32, [0.55], rounds=500).share(0) < 1


def test_probing_a_dear_proposer_costs_little():
    dear = Machine(draft=0.03)
    run = simulate(adaptive(dear), dear, 1, [0.7], rounds=8000)
    assert 0.99 < run.goodput / best_fixed(dear, 1, 0.7) < 1


def test_probes_notice_when_the_traffic_changes():
    policy = adaptive(MODEL)
    shares = [simulate(policy, MODEL, 4, [rate]).share(0) for rate in (0.05, 0.9, 0.05)]
    assert [round(it, 1) for it in shares] == [1, 0, 1]


@pytest.mark.parametrize("row", [0.0001, 0.002])
def test_a_profile_that_misjudges_the_cost_of_a_row_is_corrected(row):
    truth, policy = Machine(row=row, draft=INDEX.draft), adaptive(INDEX)
    simulate(policy, truth, 8, [0.5])
    assert simulate(policy, truth, 8, [0.5]).goodput > 0.96 * best_fixed(truth, 8, 0.5)


def test_a_proposer_that_the_profile_did_not_time_apart_is_not_taken_for_free():
    policy = Adaptive(DEEPEST)
    policy.seed(Point(it.batch, it.depth, it.seconds) for it in MODEL.profile(contexts=(64,)))
    assert simulate(policy, MODEL, 1, [0.3]).goodput > 0.96 * best_fixed(MODEL, 1, 0.3)


def test_a_machine_that_slows_down_shows_as_drift_and_changes_no_choice():
    policy = adaptive(MODEL)
    before = simulate(policy, MODEL, 1, [0.8])
    assert policy.costs.drift < 1
    after = simulate(policy, MODEL, 1, [0.8], pace=3)
    assert policy.costs.drift == pytest.approx(3 / 1.1, rel=0.05)
    assert 3 * after.goodput == pytest.approx(before.goodput, rel=0.03)
    utility = policy.costs.utility
    assert 1 < utility.lower < utility.mean < utility.upper
    assert utility.mean == pytest.approx(before.goodput * MODEL.seconds(1, 0), rel=0.1)


def test_a_gain_that_hovers_at_nothing_does_not_flap():
    policy = adaptive(MODEL)
    simulate(policy, MODEL, 8, [0.43], rounds=3000)
    standing = [it.choice.depth > 0 for it in policy.log if it.choice.why is not Why.PROBE]
    assert sum(a != b for a, b in pairwise(standing)) < len(standing) / 20


@pytest.mark.parametrize(
    ("demand", "why"),
    [
        (Demand(33, 100), Why.UNSUPPORTED),
        (Demand(1, 2000), Why.UNSUPPORTED),
        (Demand(1, 100, room=0), Why.MEMORY),
    ],
)
def test_what_is_not_feasible_runs_at_depth_zero_however_good_the_drafts(demand, why):
    policy = adaptive(INDEX)
    assert simulate(policy, INDEX, 1, [0.99], rounds=200).share(DEEPEST) > 0.9
    assert policy.choose(demand)[:2] == (0, why)


def test_with_no_profile_the_depth_is_zero():
    assert simulate(Adaptive(DEEPEST), INDEX, 1, [1.0], rounds=200).depths == [0] * 200
    policy = adaptive(INDEX)
    assert policy.choose(Demand(1, 100)).depth > 0
    policy.seed(None)
    assert policy.choose(Demand(1, 100))[:2] == (0, Why.NO_PROFILE)


def test_near_the_cap_the_depth_is_zero_unless_the_profile_shows_a_gain():
    assert simulate(adaptive(INDEX), INDEX, 32, [0.95], 300, crowded=True).share(0) < 0.1
    policy = adaptive(INDEX)
    simulate(policy, INDEX, 32, [0.95], 100, crowded=True)
    simulate(policy, INDEX, 32, [0.3], 100, crowded=True)
    run = simulate(policy, INDEX, 32, [0.3], 300, crowded=True)
    assert (run.drafts.total(), policy.log.counts[Why.CROWDED] > 0) == (0, True)


def test_a_record_holds_every_candidate_with_its_bounds_or_its_refusal():
    policy = adaptive(INDEX)
    simulate(policy, INDEX, 2, [0.9], rounds=200, room=6)
    decision = [it for it in policy.log if it.choice.why is Why.BEST][-1]
    record = json.loads(json.dumps(decision.to_json()))
    assert (record["depth"], record["profileGeneration"]) == (3, "generation")
    assert [it["refused"] for it in record["candidates"]] == [None] * 4 + ["memory"] * 2
    chosen = record["candidates"][3]
    assert chosen["tokensLower"] < chosen["tokens"] == pytest.approx(6.88, rel=0.1)
    assert chosen["secondsUpper"] > chosen["seconds"] == pytest.approx(0.014, rel=0.1)
