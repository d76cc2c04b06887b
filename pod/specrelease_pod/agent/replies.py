"""Reads a reply's counts as it passes. Its text is neither parsed nor kept."""

import json
import re
from dataclasses import dataclass, field

from specrelease_api.engines.driver import Drafts, Driver
from specrelease_api.outcomes import Ending, RequestOutcome
from specrelease_api.wire import Json, within
from specrelease_pod.governor.requests import RequestRecord

_EVENT_END = b"\n\n"
_LAST_EVENT = b"data: [DONE]" + _EVENT_END
# Inside a string a quotation mark is escaped, so generated text cannot look like these keys.
_TELLING = re.compile(
    rb'"(completion_tokens|output_tokens|predicted_n|error)":|"finish_reason": ?"'
    rb'|"stop": ?true|"type": ?"(message_stop|response\.(?:in)?complete|transcript\.text\.done)'
)
_LAST_TYPES = ("message_stop", "response.completed", "response.incomplete", "transcript.text.done")
_CUT_SHORT = ("abort", "error", "failed", "cancelled")
_MOST_HELD_BYTES = 1 << 24


@dataclass(slots=True)
class Reply:
    driver: Driver
    arrived: float
    hides_usage: bool = False
    """Whether the agent asked for the stream's usage, and the client did not."""
    unfinished: int = 1
    """The choices whose end has not come."""
    first_token: float | None = None
    ended: float = 0.0
    events: int = 0
    has_advanced: bool = False
    """Whether the last chunk had output, and not just an error or a keep-alive."""
    counted: int | None = None
    drafts: Drafts = Drafts()  # noqa: RUF009
    ending: Ending = field(default_factory=Ending)
    _held: bytes = b""

    @property
    def served(self) -> bool:
        return self.ending.outcome is RequestOutcome.SERVED

    @property
    def tokens(self) -> int:
        """Until the engine has counted them, an event stands for one."""
        return self.events if self.counted is None else self.counted

    @property
    def wait(self) -> float | None:
        """For the first token. A chat's first event can come before its refusal."""
        if self.first_token is None or self.ending.outcome is RequestOutcome.REFUSED:
            return None
        return self.first_token - self.arrived

    @property
    def decoding(self) -> tuple[int, float] | None:
        """Tokens and seconds. Unless it is streamed no first token shows, so all of it counts."""
        if not self.served or self.counted is None:
            return None
        tokens = self.counted - (self.first_token is not None)
        seconds = self.ended - (self.first_token or self.arrived)
        return (tokens, seconds) if tokens > 0 and seconds > 0 else None

    @property
    def record(self) -> RequestRecord:
        outcome = self.ending.outcome
        return RequestRecord(
            outcome, self.arrived, self.ended, self.wait, self.tokens, self.decoding
        )

    def pass_on(self, chunk: bytes, now: float) -> bytes:
        """The whole events among what has come of a stream."""
        whole, end, self._held = (self._held + chunk).rpartition(_EVENT_END)
        if len(self._held) > _MOST_HELD_BYTES:
            return whole + end + self.rest()
        whole += end
        before = self.events
        # Of events that have names, only the deltas are output.
        self.events += (_EVENT_END + whole).count(b"\n\ndata: {") + whole.count(b"delta\ndata: {")
        if _TELLING.search(whole):
            events = whole.split(_EVENT_END)[:-1]
            whole = b"".join(it + _EVENT_END for it in events if self._keeps(it))
        self.has_advanced = self.events > before
        if self.events:
            self.first_token = self.first_token or now
        self.ending.whole |= whole.endswith(_LAST_EVENT)
        return whole

    def end_stream(self) -> None:
        """The engine has no more to send, which before the reply's end is a broken stream."""
        if not self.ending.whole:
            self.ending.fail()

    def rest(self) -> bytes:
        rest, self._held = self._held, b""
        return rest

    def read(self, body: bytes) -> Json:
        parsed = _parsed(body)
        if not isinstance(parsed, list):
            return self._note(parsed if isinstance(parsed, dict) else {})
        # An engine's own route answers several prompts with a list.
        counts = (self.driver.tokens_in_reply(it) for it in parsed if isinstance(it, dict))
        self.counted = sum(it for it in counts if isinstance(it, int))
        return {}

    def _note(self, document: Json) -> Json:
        self.ending.whole |= document.get("type") in _LAST_TYPES or document.get("stop") is True
        document = within(document, "response") or document
        native = within(within(document, "meta_info"), "finish_reason")
        if isinstance(code := native.get("status_code"), int):
            self.ending.note(code)
        if document.get("status") in _CUT_SHORT or native.get("type") in _CUT_SHORT:
            self.ending.fail()
        if error := document.get("error"):
            # A stream has sent its status already, so a client's mistake shows only in this code.
            if isinstance(error, dict) and isinstance(code := error.get("code"), int):
                self.ending.note(code)
            self.ending.fail()
        for choice in choices_in(document):
            if reason := choice.get("finish_reason"):
                self.unfinished -= 1
                self.ending.whole |= self.unfinished == 0
                if reason in _CUT_SHORT:
                    self.ending.fail()
        if isinstance(tokens := self.driver.tokens_in_reply(document), int):
            self.counted, self.drafts = tokens, self.driver.drafts_in_reply(document)
        return document

    def _keeps(self, event: bytes) -> bool:
        if not _TELLING.search(event):
            return True
        document = self.read(event.partition(b"data:")[2])
        self.events -= bool(document.get("error")) and event.startswith(b"data: {")
        return not (self.hides_usage and document.get("usage") and not document.get("choices"))


def choices_in(document: Json) -> list[Json]:
    choices = document.get("choices")
    return [it for it in choices if isinstance(it, dict)] if isinstance(choices, list) else []


def choices_asked(request: Json) -> int:
    prompt, n = request.get("prompt"), request.get("n")
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return (len(request["prompt"]) if is_batch else 1) * (n if isinstance(n, int) else 1)


def with_usage(request: Json) -> Json | None:
    """A request for a stream that would not count its tokens, changed so that it does."""
    options = request.get("stream_options") or {}
    if request.get("stream") is not True or not isinstance(options, dict):
        return None
    if options.get("include_usage"):
        return None
    # That option does nothing without include_usage, and must not begin to.
    options = {name: it for name, it in options.items() if name != "continuous_usage_stats"}
    return request | {"stream_options": options | {"include_usage": True}}


def as_object(text: bytes) -> Json | None:
    return document if isinstance(document := _parsed(text), dict) else None


def _parsed(text: bytes) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
