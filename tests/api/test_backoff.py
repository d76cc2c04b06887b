import pytest

from specrelease_api.backoff import hold_for
from specrelease_api.ladder import Rung
from specrelease_api.reasons import OperatorReason, Reason
from specrelease_api.triggers import Triggers

TO_THE_PRIOR = Triggers.model_validate(
    {"capacity": {"rung": "PRIOR_RELEASE"}, "performance": {"rung": "PRIOR_RELEASE"}}
)


@pytest.mark.parametrize("reason", [Reason.PROPOSER_FAILED, OperatorReason.HOLDBACK_BELOW_BASELINE])
def test_the_back_off_doubles_and_only_the_latch_reaches_the_prior_release(reason):
    holds = [hold_for(reason.cause("x"), TO_THE_PRIOR, last, 0) for last in range(3)]
    assert [(it.seconds, it.rung) for it in holds] == [
        (30, Rung.UNLOADED),
        (60, Rung.UNLOADED),
        (None, Rung.PRIOR_RELEASE),
    ]
    assert holds[-1].cause.message == "x; latched at occurrence 3"


def test_a_correctness_fault_latches_at_once():
    hold = hold_for(Reason.AUDIT_MISMATCH.cause("x"), Triggers())
    assert (hold.seconds, hold.rung, hold.cause.message) == (None, Rung.PRIOR_RELEASE, "x")
