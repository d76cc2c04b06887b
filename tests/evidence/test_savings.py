import math
from random import Random

import pytest

from specrelease_api.ledger import SavedSums
from specrelease_evidence.savings import add, saved


@pytest.mark.parametrize("gain", [0, 0.4, -0.2])
def test_the_interval_holds_the_truth_nineteen_times_in_twenty(gain):
    random, held = Random(0), 0
    for _ in range(500):
        sums = SavedSums()
        for _ in range(40):
            sums = add(sums, random.uniform(10, 3000), random.gauss(math.log1p(gain), 0.3))
        held += (it := saved(sums)).lower <= gain * sums.seconds <= it.upper
    assert 460 <= held <= 490


def test_nothing_is_claimed_while_one_pair_has_most_of_the_weight():
    sums = add(SavedSums(), 10_000, 1)
    for _ in range(50):
        sums = add(sums, 10, 0)
    assert saved(sums) is None
