"""How an inference request ended, by one rule on every engine.

Every request for a completion has one outcome, by the same rule on every engine. The first error
decides it.

A client that hangs up at a stop of its own looks like one that gave up, so abandoned requests, like
refused ones, count as harm only beyond the baseline's. Refused requests add to no timing and no
trigger. A reply with an error status closes its connection, so that one client's mistakes are
balanced over the pods and do not all count against one.
"""

from collections import Counter
from dataclasses import dataclass
from enum import StrEnum
from http import HTTPStatus


class RequestOutcome(StrEnum):
    SERVED = "served"
    """Every choice ended while the client was there. It need not wait for `[DONE]`."""
    REFUSED = "refused"
    """Any 4xx, a wrong API key included, or an error event with such a code. A 429 is `shed`."""
    FAILED = "failed"
    """5xx, any other error event, a broken stream, or the finish reason `abort` or `error`."""
    ABANDONED = "abandoned"
    """The client left first: in the queue, in mid-stream, or waiting for a whole reply."""


SHED = "shed"
LABELS = {
    RequestOutcome.SERVED: ("completed",),
    RequestOutcome.REFUSED: ("refused", SHED),
    RequestOutcome.FAILED: ("failed",),
    RequestOutcome.ABANDONED: ("cancelled",),
}
"""Each outcome in `specrelease_requests_total`, whose labels are public."""


@dataclass(slots=True)
class Ending:
    """What a server has seen of a request. Until it sees more, the client has left."""

    error: int | None = None
    """The status of the first thing that went wrong, before the reply or within it."""
    whole: bool = False
    """Whether every choice ended while the client was there. Many hang up just then."""

    def note(self, status: int) -> None:
        if status >= HTTPStatus.BAD_REQUEST:
            self.error = self.error or status

    def fail(self) -> None:
        """For a fault that has no status, such as a broken stream."""
        self.note(HTTPStatus.INTERNAL_SERVER_ERROR)

    @property
    def outcome(self) -> RequestOutcome:
        if self.error is None:
            return RequestOutcome.SERVED if self.whole else RequestOutcome.ABANDONED
        is_fault = self.error >= HTTPStatus.INTERNAL_SERVER_ERROR
        return RequestOutcome.FAILED if is_fault else RequestOutcome.REFUSED

    @property
    def label(self) -> str:
        return SHED if self.error == HTTPStatus.TOO_MANY_REQUESTS else LABELS[self.outcome][0]


def counts_of(outcomes: Counter[RequestOutcome]) -> dict[str, int]:
    """As the fields of a meter or a block."""
    return {
        "requests": outcomes.total(),
        "errors": outcomes[RequestOutcome.FAILED],
        "refused": outcomes[RequestOutcome.REFUSED],
        "abandoned": outcomes[RequestOutcome.ABANDONED],
    }
