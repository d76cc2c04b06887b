"""Reads a completion's counts as it passes. Its text is neither parsed nor kept."""

import json
import re
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from specrelease_api.engines.driver import Drafts, Driver
from specrelease_api.wire import Json

_EVENT_END = b"\n\n"
_LAST_EVENT = b"data: [DONE]" + _EVENT_END
# Inside a string a quotation mark is escaped, so generated text cannot look like these keys.
_TELLING = re.compile(rb'"(completion_tokens|predicted_n|error)":')
_MOST_HELD_BYTES = 1 << 24


@dataclass(slots=True)
class Reply:
    driver: Driver
    arrived: float
    hides_usage: bool = False
    """Whether the agent asked for the stream's usage, and the client did not."""
    first_token: float | None = None
    ended: float = 0.0
    events: int = 0
    counted: int | None = None
    drafts: Drafts = Drafts()  # noqa: RUF009
    outcome: str = "cancelled"
    _held: bytes = b""

    @property
    def tokens(self) -> int:
        """Until the engine has counted them, an event stands for one."""
        return self.events if self.counted is None else self.counted

    @property
    def decoding(self) -> tuple[int, float] | None:
        """Tokens and seconds. Unless it is streamed no first token shows, so all of it counts."""
        if self.outcome != "completed" or self.counted is None:
            return None
        tokens = self.counted - (self.first_token is not None)
        seconds = self.ended - (self.first_token or self.arrived)
        return (tokens, seconds) if tokens > 0 and seconds > 0 else None

    def pass_on(self, chunk: bytes, now: float) -> bytes:
        """The whole events among what has come of a stream."""
        whole, end, self._held = (self._held + chunk).rpartition(_EVENT_END)
        if len(self._held) > _MOST_HELD_BYTES:
            return whole + end + self.rest()
        whole += end
        if events := whole.count(b"data: {"):
            self.events += events
            self.first_token = self.first_token or now
        if whole.endswith(_LAST_EVENT):
            self.complete()  # Clients hang up here, and do not wait for the end of the body.
        if not _TELLING.search(whole):
            return whole
        return b"".join(it + _EVENT_END for it in whole.split(_EVENT_END)[:-1] if self._keeps(it))

    def complete(self, status: int = HTTPStatus.OK) -> None:
        """An error that the reply itself has told of stands."""
        if self.outcome == "cancelled":
            self.outcome = _outcome(status)

    def rest(self) -> bytes:
        rest, self._held = self._held, b""
        return rest

    def read(self, body: bytes) -> Json:
        document = _as_object(body)
        if error := document.get("error"):
            # A stream has sent its status already, so a client's mistake shows only in this code.
            code = error.get("code") if isinstance(error, dict) else None
            self.outcome = _outcome(code) if isinstance(code, int) and code >= 400 else "failed"
        if isinstance(tokens := self.driver.tokens_in_reply(document), int):
            self.counted, self.drafts = tokens, self.driver.drafts_in_reply(document)
        return document

    def _keeps(self, event: bytes) -> bool:
        if not _TELLING.search(event):
            return True
        document = self.read(event.partition(b":")[2])
        return not (self.hides_usage and document.get("usage") and not document.get("choices"))


def _outcome(status: int) -> str:
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return "shed"
    return "completed" if status < 400 else "refused" if status < 500 else "failed"


def with_usage(body: bytes) -> bytes | None:
    """A request for a stream that would not count its tokens, changed so that it does."""
    request = _as_object(body)
    options = request.get("stream_options") or {}
    if request.get("stream") is not True or not isinstance(options, dict):
        return None
    if options.get("include_usage"):
        return None
    # That option does nothing without include_usage, and must not begin to.
    options = {name: it for name, it in options.items() if name != "continuous_usage_stats"}
    return json.dumps(request | {"stream_options": options | {"include_usage": True}}).encode()


def _as_object(text: bytes) -> Json:
    try:
        document: Any = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}
