"""Prompts to replay, from JSON Lines of prompts or OpenAI requests, ShareGPT or Spec-Bench."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from specrelease_evidence.records import UnreadableData, json_records, read_text

Message = Mapping[str, Any]

_WRAPPERS = ("data", "requests", "prompts", "questions", "items", "records", "rows")
_TURN_KEYS = ("messages", "conversations", "conversation")
_QUESTION_KEYS = ("question", "instruction", "query", "input", "text")
_CONVERSATION_KEYS = ("conversation_id", "session_id", "thread_id", "conversation", "session")
_SEGMENT_KEYS = ("segment", "category")
_ROLES = (
    {role: role for role in ("system", "developer", "tool", "function")}
    | dict.fromkeys(("user", "human", "prompter", "observation"), "user")
    | dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot"), "assistant")
    | dict.fromkeys(("ai", "function_call"), "assistant")
)
_NUMBERS = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty")
_WHOLE_NUMBERS = ("max_tokens", "min_tokens", "seed", "top_k", "priority")
_PASSED_ON = (
    *("repetition_penalty", "stop", "logit_bias", "ignore_eos", "chat_template_kwargs"),
    *("tools", "tool_choice", "response_format", "reasoning_effort"),
)
# ShareGPT's best-known copy cuts a long conversation into records named "QWJhYvA_0", "QWJhYvA_17".
_SHAREGPT_PART = re.compile(r"(?![A-Z]?[a-z]+_)([A-Za-z0-9]{7})_\d+")


@dataclass(frozen=True, slots=True)
class Prompt:
    conversation: str
    """A digest that the prompts of one conversation share."""
    segment: str
    content: str | tuple[Message, ...] = field(repr=False)
    """Text to continue, or chat messages to answer."""
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """What the record itself asked for, by OpenAI's names."""

    @property
    def text(self) -> str:
        """All of its words, for a model with no chat template."""
        if isinstance(self.content, str):
            return self.content
        return "\n\n".join(_words(message.get("content")) for message in self.content)


def read_workload(path: Path) -> tuple[Prompt, ...]:
    """One prompt for each request, or for each user's turn of a recorded conversation."""
    prompts: list[Prompt] = []
    for place, record in json_records(read_text(path), _WRAPPERS):
        try:
            prompts += _prompts_of(record)
        except UnreadableData as error:
            raise UnreadableData(f"{place}: {error}") from None
    if not prompts:
        raise UnreadableData("it holds no prompts")
    return tuple(prompts)


def short_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


def _prompts_of(record: Any) -> Iterator[Prompt]:
    fields = _fields(record)
    contents = _contents(fields)
    if not contents:
        return
    # With no ID, requests that open with the same words are taken for one conversation.
    conversation = short_digest(_conversation_id(fields) or _opening(contents[0]))
    segment = _label(fields, _SEGMENT_KEYS) or "unlabelled"
    options = _options(fields)
    yield from (Prompt(conversation, segment, content, options) for content in contents)


def _fields(record: Any) -> dict[str, Any]:
    """A batch file's or a log's request is lifted out of its envelope."""
    if isinstance(record, str):
        return {"question": record}
    if isinstance(record, list):
        return {"messages": record}
    if not isinstance(record, dict):
        raise UnreadableData("a record must be an object or a string")
    fields = {key.strip().lower(): value for key, value in record.items() if value is not None}
    for envelope in ("request", "body"):
        if isinstance(inner := fields.get(envelope), dict):
            fields |= {key.lower(): value for key, value in inner.items() if value is not None}
    return (fields["metadata"] | fields) if isinstance(fields.get("metadata"), dict) else fields


def _contents(fields: Mapping[str, Any]) -> list[str | tuple[Message, ...]]:
    for key in _TURN_KEYS:
        if isinstance(turns := fields.get(key), list):
            return list(_histories([_message(it) for it in turns], request=key == "messages"))
    if "turns" in fields:
        # No replies are recorded, so a later turn brings the earlier ones in the same message.
        turns = _texts(fields["turns"], "turns")
        return [_asked("\n\n".join(turns[: count + 1])) for count in range(len(turns))]
    if "prompt" in fields:
        prompt = fields["prompt"]
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
            return _contents({"messages": prompt})
        return list(_texts(prompt, "prompt"))
    if keys := [key for key in _QUESTION_KEYS if isinstance(fields.get(key), str)]:
        parts = ("instruction", "context", "input") if keys[0] == "instruction" else keys[:1]
        text = "\n\n".join(str(fields[key]) for key in parts if fields.get(key))
        return [_asked(*_texts(text, keys[0]))]
    raise UnreadableData("it has no prompt, messages, conversations, turns or question")


def _texts(value: Any, name: str) -> list[str]:
    texts = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise UnreadableData(f"{name} must be text or a list of texts")
    if not texts or not all(texts):
        raise UnreadableData(f"{name} is empty")
    return texts


def _asked(text: str) -> tuple[Message, ...]:
    return ({"role": "user", "content": text},)


def _message(turn: Any) -> Message:
    role = turn.get("role", turn.get("from")) if isinstance(turn, dict) else None
    if not (role := _ROLES.get(str(role).strip().lower())):
        raise UnreadableData("each message needs a role or a from, such as user, human or gpt")
    content = turn.get("content", turn.get("value", turn.get("text")))
    if not isinstance(content, str | list) and "tool_calls" not in turn:
        raise UnreadableData("each message needs a content or a value")
    kept = {key: turn[key] for key in ("name", "tool_calls", "tool_call_id") if turn.get(key)}
    return {"role": role, "content": content, **kept}


def _histories(messages: list[Message], *, request: bool) -> Iterator[tuple[Message, ...]]:
    if request and not messages:
        raise UnreadableData("messages is empty")
    if request and messages[-1]["role"] != "assistant":
        yield tuple(messages)
        return
    history: list[Message] = []
    asked = False
    for message in messages:
        asked = asked or message["role"] == "user"
        # A record cut from a longer one may open with a reply, which chat templates refuse.
        if asked or message["role"] != "assistant":
            history.append(message)
        if message["role"] == "user":
            yield tuple(history)


def _words(content: Any) -> str:
    if isinstance(content, list):
        return "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return content or ""


def _opening(content: str | tuple[Message, ...]) -> str:
    if isinstance(content, str):
        return content
    return _words(next((it for it in content if it["role"] == "user"), content[0])["content"])


def _conversation_id(fields: Mapping[str, Any]) -> str | None:
    if "conversations" in fields and (part := _SHAREGPT_PART.fullmatch(str(fields.get("id")))):
        return part[1]
    return _label(fields, _CONVERSATION_KEYS)


def _label(fields: Mapping[str, Any], keys: tuple[str, ...]) -> str | None:
    labels = (str(it).strip() for key in keys if isinstance(it := fields.get(key), str | int))
    label = next(filter(None, labels), None)
    return label and label.encode(errors="replace").decode()


def _options(fields: dict[str, Any]) -> dict[str, Any]:
    if "max_completion_tokens" in fields:
        fields = fields | {"max_tokens": fields["max_completion_tokens"]}
    options = {key: fields[key] for key in _PASSED_ON if key in fields}
    for key in (*_NUMBERS, *_WHOLE_NUMBERS):
        if key in fields:
            options[key] = _number(key, fields[key])
    if options.get("max_tokens", 1) < 1:
        raise UnreadableData("max_tokens must be at least 1")
    return options


def _number(name: str, value: Any) -> float:
    """Data frames write 64 as 64.0, and spreadsheets as "64"."""
    whole = name in _WHOLE_NUMBERS
    try:
        number = json.loads(value) if isinstance(value, str) else value
        if type(number) in (int, float) and (int(number) == number or not whole):
            return int(number) if whole else float(number)
    except (ValueError, OverflowError, RecursionError):
        pass
    raise UnreadableData(f"{name} must be a {'whole ' if whole else ''}number")
