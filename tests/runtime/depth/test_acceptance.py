import random

import pytest

from specrelease_runtime.depth.acceptance import Acceptance


def test_each_depth_is_judged_only_by_the_proposals_that_reached_it():
    acceptance, coin, truth = Acceptance(3), random.Random(0), [0.3, 0.9, 0.6]
    for _ in range(5000):
        accepted = next((depth for depth in range(3) if coin.random() > truth[depth]), 3)
        acceptance.observe(asked=3, accepted=accepted)
    assert acceptance.rates() == pytest.approx(truth, abs=0.1)


def test_a_depth_that_was_never_asked_for_is_not_taken_for_a_poor_one():
    acceptance = Acceptance(3)
    for _ in range(500):
        acceptance.observe(asked=1, accepted=1)
    assert acceptance.expected_tokens() == pytest.approx([1, 2, 3, 4], abs=0.1)
