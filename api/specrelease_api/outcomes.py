"""How an inference request ended, by one rule on every engine."""

from collections import Counter
from dataclasses import dataclass
from enum import StrEnum
from http import HTTPStatus


class RequestOutcome(StrEnum):
    SERVED = "served"
    REFUSED = "refused"
    FAILED = "failed"
    ABANDONED = "abandoned"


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
