import pytest

pytest.importorskip("pyroute2", reason="the node agent needs Linux")

from specrelease_sandbox.node.container import back_off, restarts


def test_the_back_off_doubles_up_to_a_minute():
    assert [back_off(crashes) for crashes in (1, 2, 3, 6, 7, 1000)] == [1, 2, 4, 32, 60, 60]


@pytest.mark.parametrize(
    ("policy", "after_success", "after_failure"),
    [("Always", True, True), ("OnFailure", False, True), ("Never", False, False)],
)
def test_the_policy_decides_which_exits_restart(policy, after_success, after_failure):
    assert (restarts(policy, 0), restarts(policy, 1)) == (after_success, after_failure)
