import pytest

from specrelease_pod.depth.profile import Point, Surface


def seconds(batch, context, depth):
    return 1 + 0.1 * batch * (depth + 1) + 0.001 * batch * context


SHAPES = ((1, 100), (1, 4000), (4, 100), (4, 1000))
SURFACE = Surface(Point(b, k, seconds(b, c, k), c) for b, c in SHAPES for k in (0, 4))


def test_between_measured_shapes_the_time_is_interpolated():
    curve = SURFACE.curve(3, 500)
    assert curve.target == pytest.approx([seconds(3, 500, depth) for depth in range(5)])
    assert curve.target_at(1.5) == pytest.approx(seconds(3, 500, 1.5))


@pytest.mark.parametrize(
    ("batch", "inside", "outside"), [(1, 4000, 5000), (2, 2000, 2500), (4, 1000, 1300), (5, 0, 1)]
)
def test_the_support_ends_where_the_measurements_do(batch, inside, outside):
    assert inside <= SURFACE.longest_context(batch) < outside


def test_a_shape_with_no_round_at_depth_zero_supports_nothing():
    assert Surface([Point(1, 2, 1.0, 100), Point(1, 4, 1.0, 100)]).longest_context(1) == 0
