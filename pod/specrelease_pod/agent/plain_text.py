"""Refuses a chat that could forge a turn: a stock engine takes a token's spelling for the token.

An engine takes the spelling of a special token, such as `<|im_end|>`, for the token, so a message
could forge a turn. The agent answers 400 `special_token` to a request that spells one. A request
with its own `chat_template` gets 400 too.

- Requests: Any with `messages`, or with turns in `input`, and those to `responses`, `score`,
  `rerank`, `reranking` and `audio/transcriptions`. On the other routes the client writes the whole
  prompt, and may use any token.
- Fields: Every string and key, also in tools, their calls and results, and `chat_template_kwargs`.
- Spellings: Also in Unicode's compatibility forms, in the JSON escapes of a call's `arguments`, or
  split over several strings.
- Tokens: The target's special tokens, added ones that look like `<|name|>`, and added ones with
  which its template marks turns. For a target in a bucket, which cannot be read, the turn marks of
  the common model families.
"""

import contextlib
import json
import re
import unicodedata
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator

from specrelease_api.wire import Json
from specrelease_pod.serving.chat import any_of
from specrelease_pod.serving.errors import ApiError, unsupported

# These steer sampling, where it is usual to name such a token, and reach no template.
OF_SAMPLING = {
    *("stop", "stop_sequences", "stop_regex", "bad_words", "logit_bias", "dry_sequence_breakers"),
    *("grammar", "grammar_triggers", "preserved_tokens", "structured_outputs", "regex", "ebnf"),
}


class PlainText:
    def __init__(self, special_tokens: Iterable[str]) -> None:
        self._tokens = {_folded(it).strip(): it for it in special_tokens}
        self._spelling = re.compile(any_of(self._tokens))
        self._opener = re.compile(any_of(it[0] for it in self._tokens))
        self._longest = max(map(len, self._tokens), default=0)
        self._begun: dict[str, list[str]] = defaultdict(list)
        for token in self._tokens:
            for length in range(1, len(token)):
                self._begun[token[:length]].append(token)

    def check(self, request: Json) -> None:
        """Raises ApiError."""
        for fields in (request, request.get("chat_template_kwargs")):
            if isinstance(fields, dict) and fields.get("chat_template") is not None:
                raise unsupported("chat_template")
        texts: set[str] = set()
        for name in request.keys() - OF_SAMPLING:
            # Templates trim what they join.
            own = {_folded(it).strip() for it in _strings({name: request[name]})}
            if found := self._spelling.search("\0".join(own)):
                raise self._refusal(f"{name:.80} spells", found[0], name)
            texts |= own
        if token := self._pieced_from(texts):
            raise self._refusal("the request's parts, if they are joined, spell", token)

    def _pieced_from(self, texts: set[str]) -> str | None:
        """In any order, since each engine and template has its own way to drop and join parts."""
        heads = self._begun.keys() & {
            text[opener.start() :]
            for text in texts
            for opener in self._opener.finditer(text, max(len(text) - self._longest, 0))
        }
        waiting, ordered = list(heads), sorted(texts) if heads else []
        while waiting:
            head = waiting.pop()
            for token in self._begun[head]:
                rest = token[len(head) :]
                at = bisect_left(ordered, rest)
                if at < len(ordered) and ordered[at].startswith(rest):
                    return token
                longer = {head + rest[:n] for n in range(1, len(rest)) if rest[:n] in texts}
                waiting += longer - heads
                heads |= longer
        return None

    def _refusal(self, who: str, token: str, param: str | None = None) -> ApiError:
        message = f"{who} the special token {self._tokens[token]}, which this engine cannot take "
        return ApiError(400, "special_token", message + "as plain text", param)


def _folded(text: str) -> str:
    """A tokenizer's normalizer can make a token of text that does not spell it."""
    return unicodedata.normalize("NFKD", text)


def _strings(value: object) -> Iterator[str]:
    """Keys too: a template prints those of a tool's schema."""
    waiting = [value]
    while waiting:
        if isinstance(value := waiting.pop(), str):
            yield value
        elif isinstance(value, list):
            waiting += value
        elif isinstance(value, dict):
            waiting += (*value, *value.values())
            # A tool call's are JSON in a string, whose escapes the engine undoes.
            if isinstance(arguments := value.get("arguments"), str):
                with contextlib.suppress(ValueError, RecursionError):
                    waiting.append(json.loads(arguments))
