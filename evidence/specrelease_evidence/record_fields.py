"""One record of a workload. A field is taken when it is used, so what is left can be named."""

import json
from typing import Any

from specrelease_evidence.records import UnreadableData, field_name

Message = dict[str, Any]

_ROLES = (
    {role: role for role in ("system", "developer", "tool", "function")}
    | dict.fromkeys(("user", "human", "prompter", "observation"), "user")
    | dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot"), "assistant")
    | dict.fromkeys(("ai", "function_call"), "assistant")
)
_CAPS = ("max_completion_tokens", "max_tokens", "max_new_tokens", "max_output_tokens")
_NUMBERS = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty")
_WHOLE_NUMBERS = ("min_tokens", "seed", "top_k", "priority")
_PASSED_ON = (
    *("repetition_penalty", "stop", "stop_token_ids", "logit_bias", "chat_template_kwargs"),
    *("tools", "tool_choice", "response_format", "reasoning_effort"),
)
_IN_A_MESSAGE = ("name", "tool_calls", "tool_call_id")
# These change nothing that a model is asked.
_BOOKKEEPING = {"id", "question_id", "custom_id", "method", "url", "stream", "stream_options"}


class Fields:
    """By their names in lower case. An empty field is an absent one."""

    def __init__(self, record: Any) -> None:
        if isinstance(record, str | list):
            record = {"question" if isinstance(record, str) else "messages": record}
        if not isinstance(record, dict):
            raise UnreadableData("a record must be an object or a string")
        self.empty: set[str] = set()
        self.dropped: set[str] = set()
        self._given = self._named(record)
        self.in_batch = "custom_id" in self._given
        if str(self.peek("url")).endswith(("/embeddings", "/moderations")):
            raise UnreadableData("its url is not one that generates text; remove the record")
        # A batch file's or a log's request is lifted out of its envelope.
        for envelope in ("request", "body", "extra_body"):
            if isinstance(self.peek(envelope), dict):
                inner = self._named(self.pop(envelope))
                if envelope != "extra_body":  # A log's own `system` is no part of a request.
                    self.dropped |= {it for it in ("system", "context") if self.pop(it)}
                self.dropped |= {it for it in inner if self._given.get(it, inner[it]) != inner[it]}
                self._given |= inner
        has_labels = isinstance(self.peek("metadata"), dict)
        self._metadata = self._named(self.pop("metadata")) if has_labels else {}

    def __contains__(self, name: str) -> bool:
        return name in self._given

    def peek(self, name: str) -> Any:
        return self._given.get(name)

    def pop(self, name: str) -> Any:
        return self._given.pop(name, None)

    def label(self, names: tuple[str, ...]) -> str | None:
        for name in names:
            for fields in (self._given, self._metadata):
                if isinstance(value := fields.get(name), str | int | float):
                    del fields[name]
                    whole = isinstance(value, float) and value.is_integer()
                    if label := str(int(value) if whole else value).strip():
                        return label.encode(errors="replace").decode()
        return None

    def unused(self) -> list[str]:
        names = {*self._given, *self.dropped, *(f"metadata.{it}" for it in self._metadata)}
        return sorted(set(map(field_name, names - _BOOKKEEPING)))

    def _named(self, record: dict[str, Any]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for key, value in record.items():
            name = key.strip().lower()
            if value in (None, "") or (value == [] and name not in _PASSED_ON):
                self.empty.add(name)
            elif fields.setdefault(name, value) is not value and fields[name] != value:
                raise UnreadableData(f"{field_name(name)} is given twice; remove one")
        return fields


def messages_in(fields: Fields, name: str) -> list[Message]:
    messages = []
    for number, turn in enumerate(fields.pop(name), start=1):
        rest = {k: v for k, v in turn.items() if v is not None} if isinstance(turn, dict) else {}
        role = _ROLES.get(str(_pop_first(rest, "role", "from")).strip().lower())
        if not role:
            raise UnreadableData(f"message {number} needs a role or a from: user, human, gpt...")
        content = _pop_first(rest, "content", "value", "text")
        if not isinstance(content, str | list) and (content or "tool_calls" not in turn):
            raise UnreadableData(f"message {number} needs a content or a value, as text or parts")
        kept = {key: value for key in _IN_A_MESSAGE if (value := rest.pop(key, None))}
        fields.dropped.update(f"{name}.{key}" for key, value in rest.items() if value)
        messages.append({"role": role, "content": content, **kept})
    return messages


def options_in(fields: Fields) -> dict[str, Any]:
    options = {name: fields.pop(name) for name in _PASSED_ON if name in fields}
    for name in (*_NUMBERS, *_WHOLE_NUMBERS):
        if name in fields:
            options[name] = _number(name, fields.pop(name), whole=name in _WHOLE_NUMBERS)
    if isinstance(penalty := options.get("repetition_penalty"), str):
        options["repetition_penalty"] = _number("repetition_penalty", penalty, whole=False)
    if cap := next((name for name in _CAPS if name in fields), None):
        options["max_tokens"] = _number(cap, fields.pop(cap), whole=True)
        if options["max_tokens"] < 1:
            raise UnreadableData(f"{cap} must be at least 1")
    if "ignore_eos" in fields:
        flag = str(fields.pop("ignore_eos")).strip().lower()
        if flag not in ("true", "false", "1", "0"):
            raise UnreadableData("ignore_eos must be true or false")
        options["ignore_eos"] = flag in ("true", "1")
    return options


def _pop_first(turn: dict[str, Any], *names: str) -> Any:
    return next((turn.pop(name) for name in names if name in turn), None)


def _number(name: str, value: Any, *, whole: bool) -> float:
    """Data frames write 64 as 64.0, and spreadsheets as "64"."""
    try:
        number = json.loads(value) if isinstance(value, str) else value
        if type(number) in (int, float) and (int(number) == number or not whole):
            return int(number) if whole else float(number)
    except (ValueError, OverflowError, RecursionError):
        pass
    raise UnreadableData(f"{name} must be a {'whole ' if whole else ''}number")
