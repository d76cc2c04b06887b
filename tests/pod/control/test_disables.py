from specrelease_api.control import LocalDisable
from specrelease_api.ladder import Rung, Scope
from specrelease_api.reasons import Reason
from specrelease_pod.control.disables import Disables


def disable(epoch, reason, scope):
    rungs = {"state_before": Rung.ENABLED, "state_after": Rung.TARGET_ONLY}
    return LocalDisable(number=epoch, time=0, scope=scope, cause=reason.cause("x"), **rungs)


def test_a_storm_with_no_operator_is_bounded_and_hides_no_latch(tmp_path):
    Disables(tmp_path).add(
        [disable(epoch, Reason.RESERVE_BREACHED, Scope.POD) for epoch in range(1, 80)]
        + [disable(epoch, Reason.AUDIT_MISMATCH, Scope.RELEASE) for epoch in range(80, 90)]
    )
    restarted = Disables(tmp_path)
    assert [it.number for it in restarted.unseen] == [*range(1, 65), 80]
    restarted.acknowledge(89)
    assert not restarted.unseen
    assert [it.number for it in restarted.stored.last_of_each_reason] == [79, 89]
