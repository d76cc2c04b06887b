"""The requests in an engine, followed through its records, and how a client's request ended."""

from dataclasses import dataclass

from specrelease_api.outcomes import RequestOutcome
from specrelease_pod.governor.progress import Progress
from specrelease_pod.permit import PermitMode
from specrelease_pod.records import Arrival, Departure, RoundRecord

_DECODE_TIMES_KEPT = 50


@dataclass(frozen=True, slots=True)
class RequestRecord:
    """One for each client's request, however many choices it has.

    It comes from the server, since an engine sees no refusal and may die.
    """

    outcome: RequestOutcome
    arrived: float
    ended: float
    wait: float | None = None
    """For the first token. This and the rest are for an engine that gives no record of rounds."""
    tokens: int = 0
    decoding: tuple[int, float] | None = None
    """Tokens and seconds, if it was served."""


@dataclass(slots=True)
class OpenRequest:
    arrived: float
    first_token: float | None = None
    last_token: float = 0.0
    later_tokens: int = 0
    """Those after the round that gave it its first."""
    used_drafts: bool = False


class OpenRequests:
    def __init__(self) -> None:
        self._open: dict[int, OpenRequest] = {}
        self._mean_decode_seconds = 0.0
        self._decodes = 0

    def __len__(self) -> int:
        return len(self._open)

    def arrive(self, arrival: Arrival) -> None:
        self._open[arrival.request_id] = OpenRequest(arrival.time)

    def advance(self, round_: RoundRecord) -> Progress:
        decoded = {id_: 0 for id_, it in self._open.items() if it.first_token is not None}
        first_token_seconds = []
        for request_id, committed, drafted, _ in round_.requests:
            # A governor that starts beside a busy engine has missed some arrivals.
            if (request := self._open.get(request_id)) is None:
                continue
            if request.first_token is None:
                request.first_token = round_.end
                first_token_seconds.append(round_.end - request.arrived)
            else:
                decoded[request_id] = committed
                request.later_tokens += committed
            request.last_token = round_.end
            request.used_drafts |= drafted > 0
        speculated = round_.mode is PermitMode.ON
        return Progress(
            *(round_.start, round_.end, decoded, tuple(first_token_seconds)),
            waiting=len(self._open) - len(decoded) - len(first_token_seconds),
            speculated=speculated,
            has_drafts=speculated and round_.depth > 0,
            overhead=round_.overhead,
        )

    def depart(self, departure: Departure) -> OpenRequest | None:
        request = self._open.pop(departure.request_id, None)
        if request and request.first_token is not None:
            self._decodes = min(self._decodes + 1, _DECODE_TIMES_KEPT)
            seconds = departure.time - request.first_token
            self._mean_decode_seconds += (seconds - self._mean_decode_seconds) / self._decodes
        return request

    def forget(self) -> None:
        """They neither ended nor failed."""
        self._open.clear()

    def decode_seconds(self, now: float) -> float:
        """How long a recent request took, from its first token."""
        if self._decodes:
            return self._mean_decode_seconds
        # Until one ends, requests are known only to last as long as the oldest has.
        starts = [it.first_token for it in self._open.values() if it.first_token is not None]
        return now - min(starts, default=now)
