import random
from dataclasses import dataclass, replace

import pytest

from specrelease_api.bundle import Coordination
from specrelease_runtime.remote.coordination import Coordinator

DEPTH = 2


@dataclass(frozen=True)
class Rig:
    """Times are in rounds of one row."""

    batch: int
    draft_step: float
    row: float
    stalls: float = 0.0


ONE, FOUR, QUICK_DRAFTER = Rig(1, 0.35, 0.05), Rig(4, 0.5, 0.12), Rig(1, 0.05, 0.01)


def speed(coordinator, rig, rounds=3000):
    """On text that turns easy and hard, with noisy times."""
    chance, tokens, seconds = random.Random(0), 0, 0.0
    valid, rates, was_parallel = [], [0.75] * rig.batch, False
    for _ in range(rounds):
        coordinator.choose(rig.batch, DEPTH)
        overlaps, was_parallel = was_parallel and coordinator.is_parallel, coordinator.is_parallel
        offered = valid if overlaps else [True] * rig.batch
        rates = [chance.choice((0.55, 0.75, 0.9)) if chance.random() < 0.04 else p for p in rates]
        accepted, valid = [], []
        for has_drafts, rate in zip(offered, rates, strict=True):
            right = [chance.random() < rate for _ in range(DEPTH + 1)]
            accepted += [[*right[:DEPTH], False].index(False) + 1] * has_drafts
            valid.append(all(right) if has_drafts else right[0])
        verify, draft = 1 + rig.row * (rig.batch - 1 + DEPTH * sum(offered)), DEPTH * rig.draft_step
        took = max(verify, draft + rig.draft_step) if overlaps else verify + draft
        took *= chance.lognormvariate(0, 0.1)
        coordinator.observe(rig.batch, accepted, took + 50 * (chance.random() < rig.stalls))
        tokens, seconds = tokens + sum(accepted) + offered.count(False), seconds + took
    return tokens / seconds


def best_fixed(rig):
    fixed = Coordination.ORDINARY, Coordination.PARALLEL
    return max(speed(Coordinator(it), rig) for it in fixed)


@pytest.mark.parametrize("rig", [ONE, FOUR, QUICK_DRAFTER, replace(ONE, stalls=0.02)])
def test_auto_is_within_two_percent_of_the_better_fixed_coordination(rig):
    assert speed(Coordinator(Coordination.AUTO), rig) > 0.98 * best_fixed(rig)


def test_auto_follows_a_drafter_that_changes_its_pace():
    coordinator = Coordinator(Coordination.AUTO)
    for rig in (ONE, QUICK_DRAFTER, ONE):
        assert speed(coordinator, rig) > 0.96 * best_fixed(rig)


def test_the_critical_invalidation_is_where_the_measured_times_draw():
    coordinator = Coordinator(Coordination.AUTO)
    for _ in range(100):
        coordinator.choose(1, DEPTH)
        coordinator.observe(1, [3], 30 if coordinator.is_parallel else 40)
    invalidation = coordinator.critical
    assert (invalidation + (1 - invalidation) * 3) / 30 == pytest.approx(3 / 40)


@pytest.mark.parametrize(
    ("setting", "rig"), [(Coordination.PARALLEL, QUICK_DRAFTER), (Coordination.ORDINARY, ONE)]
)
def test_a_fixed_coordination_never_switches(setting, rig):
    speed(coordinator := Coordinator(setting), rig, 200)
    assert coordinator.is_parallel is (setting is Coordination.PARALLEL)
