import pytest

from specrelease_pod.depth.costs import Costs, Timing
from specrelease_pod.depth.profile import Point, Surface


@pytest.mark.parametrize("depths", [(), (0,), (0, 1)])
def test_a_round_that_only_reads_prompts_is_outside_any_profile(depths):
    costs = Costs(Surface([Point(1, depth, 0.01) for depth in depths]))
    costs.observe([Timing(0, 0, 0, 0, 0, 0.01, 0.0, False)])
    assert not costs.supports(0, 0)
    assert costs.supports(1, 0) is (len(depths) > 1)
