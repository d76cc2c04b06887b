"""The JSON of completions and chat completions, whole and in chunks.

Log-probabilities can run to megabytes, so their arrays are iterators, which delivery reads.
"""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from specrelease_api.wire import Json
from specrelease_runtime.server.choice import CallPart, Choice, Delta, Scored
from specrelease_runtime.server.text import Text

# JSON has no minus infinity.
_LEAST_LOGPROB = -9999.0


class ReplyFormat(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, release_id: str, text: Text, *, logprobs: bool) -> None:
        self._text = text
        self._wants_logprobs = logprobs
        self._header = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": release_id,
        }

    def whole(self, deltas: Sequence[Delta], usage: Json) -> Json:
        by_choice: dict[int, list[Delta]] = {}
        for delta in deltas:
            by_choice.setdefault(delta.index, []).append(delta)
        choices = [self._choice(_joined(by_choice[it]), whole=True) for it in sorted(by_choice)]
        return {**self._header, "object": self.whole_object, "choices": choices, "usage": usage}

    def chunk(self, delta: Delta) -> Json:
        choices = [self._choice(delta, whole=False)]
        return {**self._header, "object": self.chunk_object, "choices": choices}

    def usage_chunk(self, usage: Json) -> Json:
        return {**self._header, "object": self.chunk_object, "choices": [], "usage": usage}

    def _choice(self, delta: Delta, *, whole: bool) -> Json:
        return {
            "index": delta.index,
            **self._content(delta, whole=whole),
            "logprobs": self._logprobs(delta.scored) if self._wants_logprobs else None,
            "finish_reason": delta.finish,
        }

    def _spelling(self, token: int) -> str:
        data = self._text.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    @abstractmethod
    def _content(self, delta: Delta, *, whole: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, scored: Sequence[Scored]) -> Json: ...


class CompletionFormat(ReplyFormat):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _content(self, delta: Delta, *, whole: bool) -> Json:
        return {"text": delta.text}

    def _logprobs(self, scored: Sequence[Scored]) -> Json:
        return {
            "tokens": (self._spelling(it.token) for it in scored),
            "token_logprobs": (_finite(it.logprobs.chosen) for it in scored),
            "top_logprobs": (
                {
                    self._spelling(token): _finite(logprob)
                    for token, logprob in (*it.logprobs.top, (it.token, it.logprobs.chosen))
                }
                for it in scored
            ),
            "text_offset": (it.offset for it in scored),
        }


class ChatFormat(ReplyFormat):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: str, release_id: str, text: Text, *, logprobs: bool) -> None:
        super().__init__(model, release_id, text, logprobs=logprobs)
        self._begun: set[int] = set()

    def _content(self, delta: Delta, *, whole: bool) -> Json:
        role = {} if delta.index in self._begun else {"role": "assistant"}
        self._begun.add(delta.index)
        message: Json = {**role, "content": delta.text}
        if delta.calls:
            calls = [_call(part) | ({} if whole else {"index": part.index}) for part in delta.calls]
            message |= {"content": delta.text or None, "tool_calls": calls}
        return {"message" if whole else "delta": message}

    def _logprobs(self, scored: Sequence[Scored]) -> Json:
        return {
            "content": (
                self._token(it.token, it.logprobs.chosen)
                | {"top_logprobs": [self._token(*other) for other in it.logprobs.top]}
                for it in scored
            )
        }

    def _token(self, token: int, logprob: float) -> Json:
        data = list(self._text.token_bytes(token))
        return {"token": self._spelling(token), "logprob": _finite(logprob), "bytes": data}


def usage_of(prompt_tokens: int, choices: Sequence[Choice]) -> Json:
    completion_tokens = sum(choice.tokens for choice in choices)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "speculation": {
            "accepted": sum(choice.accepted for choice in choices),
            "rejected": sum(choice.rejected for choice in choices),
        },
    }


def _joined(deltas: Sequence[Delta]) -> Delta:
    text = "".join(delta.text for delta in deltas)
    scored = tuple(it for delta in deltas for it in delta.scored)
    calls = []
    for _, group in groupby((it for delta in deltas for it in delta.calls), lambda it: it.index):
        parts = list(group)
        calls.append(replace(parts[0], arguments="".join(it.arguments for it in parts)))
    return Delta(deltas[0].index, text, scored, deltas[-1].finish, tuple(calls))


def _call(part: CallPart) -> Json:
    if part.id is None:
        return {"function": {"arguments": part.arguments}}
    function = {"name": part.name, "arguments": part.arguments}
    return {"id": part.id, "type": "function", "function": function}


def _finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB
