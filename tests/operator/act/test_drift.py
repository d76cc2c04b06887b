import pytest

from specrelease_operator.act.drift import covers


@pytest.mark.parametrize(
    ("live", "wanted", "same"),
    [
        ({"cpu": "10m", "memory": "1Mi"}, {"cpu": 0.01, "memory": "1024Ki"}, True),
        ({"cpu": "2"}, {"cpu": 1}, False),
        ({"a": 1, "defaulted": 2}, {"a": 1, "empty": "", "off": False}, True),
        ({"image": "other"}, {"image": "ours"}, False),
        ({"replicas": 3}, {"replicas": 0}, False),
        ([{"name": "injected"}, {"name": "ours", "x": 1}], [{"name": "ours"}], True),
        ([], [{"name": "ours"}], False),
    ],
)
def test_only_real_drift_is_written_again(live, wanted, same):
    assert covers(live, wanted) is same
