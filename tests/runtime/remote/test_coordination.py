import itertools

import pytest

from specrelease_api.bundle import Coordination
from specrelease_runtime.remote.coordination import Coordinator, critical_invalidation


def test_with_drafting_hidden_the_threshold_is_the_papers():
    gamma, accepted, draft, verify = 5, 3.0, 2.0, 30.0
    serial = (gamma - 1) * draft
    papers = serial * accepted / ((verify + serial) * (accepted - 1))
    assert critical_invalidation(accepted, verify, serial, gamma * draft) == pytest.approx(papers)


def test_overlap_is_worthless_with_no_gain_or_a_drafter_that_cannot_keep_up():
    assert critical_invalidation(1.0, 30, 8, 10) == critical_invalidation(3.0, 5, 40, 50) == 0


def parallel_share(coordinator, one_invalidated_in, rounds=8000):
    """With r* at 0.32."""
    outcomes, parallel = itertools.count(), 0
    for _ in range(rounds):
        coordinator.verify_seconds.append(30)
        coordinator.step_seconds.append(2)
        coordinator.accepted.append(3)
        coordinator.choose(4)
        if coordinator.is_parallel:
            coordinator.invalidated.append(next(outcomes) % one_invalidated_in == 0)
            parallel += 1
    return parallel / rounds


def test_it_follows_the_invalidation_across_the_threshold_and_back():
    coordinator = Coordinator(Coordination.AUTO)
    assert parallel_share(coordinator, 4) > 0.99
    assert parallel_share(coordinator, 2) < 0.05
    assert parallel_share(coordinator, 4) > 0.7


def test_a_fixed_coordination_never_switches():
    assert parallel_share(Coordinator(Coordination.PARALLEL), 1) == 1
    assert parallel_share(Coordinator(Coordination.ORDINARY), 100) == 0
