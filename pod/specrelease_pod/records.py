"""What an engine tells the governor of its work. Only counts and times: never a token.

Times are on the monotonic clock. Like `permit` and `fault`, it needs only the standard library.
"""

from typing import NamedTuple

from specrelease_pod.permit import PermitMode


class Arrival(NamedTuple):
    """The engine has queued one choice of a client's request."""

    request_id: int
    time: float
    adapter: str = ""


class Departure(NamedTuple):
    """It has finished, failed or been cancelled. This follows the record of its last round."""

    request_id: int
    time: float
    failed: bool = False


class RequestTokens(NamedTuple):
    """One request's part in a round."""

    request_id: int
    committed: int
    drafted: int = 0
    accepted: int = 0


class RoundRecord(NamedTuple):
    permit_id: int
    mode: PermitMode
    """What the round ran under, which is OFF if its permit was spent or had expired."""
    start: float
    """When the round before it ended, or when this one began if the engine was idle."""
    end: float
    requests: tuple[RequestTokens, ...] = ()
    """Those that got tokens."""
    batch: int = 0
    prompt_tokens: int = 0
    depth: int = 0
    seconds: float = 0.0
    """The step alone, without what the engine did between two steps."""
    shadow_proposals: int = 0
    shadow_matches: int = 0
    overhead: float = 0.0
    """Of a round in mode OFF: the seconds that an engine with no proposer would not have spent."""
