from datetime import UTC, datetime

import pytest

from hack.support.kubectl import is_stuck
from specrelease_api.ladder import Cause, Rung, Trigger
from specrelease_api.status import Condition, Latch, Phase, ReleaseStatus


@pytest.mark.parametrize(
    ("stalled", "latched", "expected"),
    [("True", "this", False), ("True", "earlier", True), ("False", "earlier", False)],
)
def test_a_canary_whose_latch_is_not_yet_confirmed_is_not_stuck(stalled, latched, expected):
    now = datetime.now(UTC)
    cause = Cause(trigger=Trigger.GATE, reason_code="GoodputBelowBaseline", message="")
    latch = Latch(release_id=latched, revision="r", rung=Rung.PRIOR_RELEASE, cause=cause, time=now)
    words = {"type": "Stalled", "status": stalled, "reason": cause.reason_code, "message": ""}
    condition = Condition(**words, observed_generation=1, last_transition_time=now)
    status = ReleaseStatus(
        phase=Phase.CANARY, release_id="this", latches=(latch,), conditions=(condition,)
    )
    assert is_stuck(status) is expected
