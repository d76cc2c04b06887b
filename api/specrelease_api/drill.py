"""What `specrelease drill` and a server that allows drills say to each other."""

from pydantic import Field

from specrelease_api.control import LocalDisable
from specrelease_api.ladder import Rung
from specrelease_api.reasons import REASONS, Reason
from specrelease_api.wire import Input, Value

DRILL_PATH = "/drills"
TOKEN_VARIABLE = "SPECRELEASE_DRILL_TOKEN"
LATE_RESULT = "LateResult"
"""The one fault with no reason code: it is discarded and counted."""
# A remote drafter is drilled by stopping it.
FAULTS = (LATE_RESULT, *(it for it in REASONS if it != Reason.DRAFTER_OVERLOADED))


class DrillRequest(Input):
    token: str = Field(repr=False)
    """In the body, because the API server's proxy does not pass an Authorization header on."""
    fault: str | None = None
    """With none, the server only says how it stands."""


class DrillOutcome(Value):
    """What the server saw. Judging it is left to the caller."""

    skipped: str | None = None
    """Why this fault has no trigger to fire here."""
    noticed: bool = False
    disable: LocalDisable | None = None
    """For readiness it may be an earlier one, whose window is still open."""
    lowering_disables: int = 0
    failed_requests: int = 0
    rounds_held: int = 0
    """Rounds that were published after the disable, and before the end of its back-off."""
    speculative_rounds_held: int = 0
    same_output: bool | None = None
    """Whether the requests that met the fault got what they get at K=0, where that is promised."""


class DrillAnswer(Value):
    release_id: str
    rung: Rung
    time: float
    outcome: DrillOutcome | None = None
