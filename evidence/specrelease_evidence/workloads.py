"""Prompts to replay, from JSON Lines of prompts or OpenAI requests, ShareGPT or Spec-Bench."""

import hashlib
import json
import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from specrelease_evidence.record_fields import Fields, Message, messages_in, options_in
from specrelease_evidence.records import Note, UnreadableData, json_records, read_text

_WRAPPERS = ("data", "requests", "prompts", "questions", "items", "records", "rows")
_TURN_KEYS = ("messages", "conversations", "conversation")
_REQUEST_KEYS = ("messages", "prompt", "input")
_QUESTION_KEYS = ("question", "instruction", "query", "input", "text")
_SYSTEM_KEYS = ("system", "system_prompt", "instructions")
_CONVERSATION_KEYS = ("conversation_id", "session_id", "thread_id", "conversation", "session")
_SEGMENT_KEYS = ("segment", "category")
# ShareGPT's best-known copy cuts a long conversation into records named "QWJhYvA_0", "QWJhYvA_17".
_SHAREGPT_PART = re.compile(r"(?![A-Z]?[a-z]+_)([A-Za-z0-9]{7})_\d+")
_BREAK = "\n\n"
_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Turns:
    """The start of a conversation, whose prompts all share the one copy of its messages."""

    whole: tuple[Message, ...]
    count: int
    size: int
    joined: bool = False
    """Whether the user's turns make one message, since no replies were recorded."""

    def messages(self) -> tuple[Message, ...]:
        messages = self.whole[: self.count]
        if not self.joined:
            return messages
        text = _BREAK.join(it["content"] for it in messages if it["role"] == "user")
        return (*(it for it in messages if it["role"] != "user"), _said("user", text))


@dataclass(frozen=True, slots=True)
class Prompt:
    conversation: str
    """A digest that the prompts of one conversation share."""
    segment: str
    source: str | tuple[Message, ...] | Turns = field(repr=False)
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """What the record itself asked for, by OpenAI's names."""

    @property
    def content(self) -> str | tuple[Message, ...]:
        """Text to continue, or chat messages to answer."""
        return self.source.messages() if isinstance(self.source, Turns) else self.source

    @property
    def text(self) -> str:
        """All of its words, for a model with no chat template."""
        content = self.content
        return content if isinstance(content, str) else _BREAK.join(map(_words, content))

    @property
    def size(self) -> int:
        """The length of its text."""
        return self.source.size if isinstance(self.source, Turns) else len(self.text)


@dataclass(slots=True)
class _Record:
    sources: Sequence[str | Turns]
    conversation: str | None
    segment: str
    options: Mapping[str, Any]
    in_batch: bool


def read_workload(path: Path, note: Note = _log.warning) -> tuple[Prompt, ...]:
    """One prompt for each request, or for each user's turn of a recorded conversation."""
    records: list[_Record] = []
    left_out: dict[str, list[str]] = defaultdict(list)
    for place, written in json_records(read_text(path), _WRAPPERS, note):
        try:
            fields = Fields(written)
            record = _record(fields)
        except UnreadableData as error:
            raise UnreadableData(f"{place}: {error}") from None
        if record:
            records.append(record)
        for name in fields.unused() if record else [""]:
            left_out[name].append(place)
    if not records:
        raise UnreadableData("it holds no prompts")
    for name, places in left_out.items():
        what = f"the field {name} is ignored" if name else "a record with no prompt is left out"
        note(f"{places[0]}: {what}" + f", here and in {len(places) - 1} more" * (len(places) > 1))
    segments = _spellings([it.segment for it in records], note)
    return tuple(
        Prompt(name, segments[record.segment], source, record.options)
        for record, name in zip(records, _conversations(records), strict=True)
        for source in record.sources
    )


def short_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


def _record(fields: Fields) -> _Record | None:
    part = "conversations" in fields and _SHAREGPT_PART.fullmatch(str(fields.peek("id")))
    if not (sources := _sources(fields)):
        return None
    conversation = fields.label(_CONVERSATION_KEYS)
    segment = fields.label(_SEGMENT_KEYS) or "unlabelled"
    options = options_in(fields)
    return _Record(sources, part[1] if part else conversation, segment, options, fields.in_batch)


def _sources(fields: Fields) -> Sequence[str | Turns]:
    for key in (*_TURN_KEYS, "turns", "prompt", "input"):
        turns = fields.peek(key)
        if isinstance(turns, list) and (key in _TURN_KEYS or isinstance(turns[0], dict)):
            messages = _with_system(fields, messages_in(fields, key))
            if key not in _REQUEST_KEYS or messages[-1]["role"] == "assistant":
                return _histories(messages)
            return _prefixes(messages)[-1:]
        if key == "turns" and key in fields:
            asked = [_said("user", it) for it in _texts(fields.pop(key), key)]
            return [replace(it, joined=True) for it in _histories(_with_system(fields, asked))]
        if key == "prompt" and key in fields:
            return _texts(fields.pop(key), key)
    if keys := [key for key in _QUESTION_KEYS if isinstance(fields.peek(key), str)]:
        is_task = keys[0] == "instruction"
        order = ("instruction", "context", "input") if is_task else ("context", keys[0])
        texts = [key for key in order if _is_text(fields.peek(key))]
        parts = [it for key in texts for it in _texts(fields.pop(key), key)]
        return _histories(_with_system(fields, [_said("user", _BREAK.join(parts))]))
    if fields.empty.isdisjoint((*_TURN_KEYS, "turns", "prompt", *_QUESTION_KEYS)):
        raise UnreadableData("it has no prompt, messages, conversations, turns or question")
    return ()


def _is_text(value: Any) -> bool:
    return all(isinstance(it, str) for it in (value if isinstance(value, list) else [value]))


def _texts(value: Any, name: str) -> list[str]:
    if not _is_text(value):
        raise UnreadableData(f"{name} must be text or a list of texts")
    texts = value if isinstance(value, list) else [value]
    if not all(texts):
        raise UnreadableData(f"{name} holds an empty text; remove it")
    return texts


def _said(role: str, text: str) -> Message:
    return {"role": role, "content": text}


def _with_system(fields: Fields, messages: list[Message]) -> list[Message]:
    key = next((it for it in _SYSTEM_KEYS if isinstance(fields.peek(it), str)), None)
    if key is None or messages[0]["role"] in ("system", "developer"):
        return messages
    return [_said("system", fields.pop(key)), *messages]


def _histories(messages: list[Message]) -> list[Turns]:
    # A record cut from a longer one may open with a reply, which chat templates refuse.
    asked = next((at for at, it in enumerate(messages) if it["role"] == "user"), 0)
    kept = [it for it in messages[:asked] if it["role"] != "assistant"] + messages[asked:]
    return [it for it in _prefixes(kept) if kept[it.count - 1]["role"] == "user"]


def _prefixes(messages: list[Message]) -> list[Turns]:
    whole = tuple(messages)
    sizes = accumulate(len(_words(it)) + len(_BREAK) for it in whole)
    return [Turns(whole, count, size - len(_BREAK)) for count, size in enumerate(sizes, start=1)]


def _words(message: Message) -> str:
    if isinstance(content := message.get("content"), list):
        return "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return content or ""


def _conversations(records: list[_Record]) -> list[str]:
    """With no ID, records that open with the same words are taken for one conversation.

    In a batch, or where all open alike, those words are a template. There a record belongs only
    with those that it continues.
    """
    openings = [_opening(it.sources[0]) for it in records]
    names = [it.conversation or words for it, words in zip(records, openings, strict=True)]
    sharing: dict[str, list[int]] = defaultdict(list)
    all_alike = len(set(names)) == 1
    for at, record in enumerate(records):
        if not record.conversation and (all_alike or record.in_batch):
            sharing[names[at]].append(at)
    for group in sharing.values():
        steps = {at: list(_steps(records[at].sources[-1])) for at in group}
        ends = {it[-1] for it in steps.values()}
        roots = {at: next(filter(ends.__contains__, it)) for at, it in steps.items()}
        if len(set(roots.values())) > 1:
            for at, root in roots.items():
                names[at] = root
    return [short_digest(name) for name in names]


def _opening(source: str | Turns) -> str:
    if isinstance(source, str):
        return source
    return _words(next((it for it in source.whole if it["role"] == "user"), source.whole[0]))


def _steps(source: str | Turns) -> Iterator[str]:
    """A digest of the conversation so far, after each message."""
    digest = ""
    for message in [source] if isinstance(source, str) else source.whole[: source.count]:
        yield (digest := short_digest(digest + json.dumps(message, sort_keys=True)))


def _spellings(labels: list[str], note: Note) -> dict[str, str]:
    """Labels that differ only in how they were typed take their commonest spelling."""
    commonest: dict[str, str] = {}
    spellings = {}
    for label, _ in Counter(labels).most_common():
        key = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        spellings[label] = commonest.setdefault(key, label)
    if merged := len(spellings) - len(commonest):
        note(f"segments whose names differ only in case or spelling are merged: {merged}")
    return spellings
