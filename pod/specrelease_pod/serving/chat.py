"""Chat templates. They come with a checkpoint, so they run in a sandbox."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from specrelease_pod.serving.errors import ApiError, invalid


class TextError(Exception):
    """The checkpoint's tokenizer files cannot be used."""


class _GenerationTag(Extension):
    """Training marks the assistant's turns with this tag. It adds no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class ChatTemplate:
    """Offers a template all that `transformers` does, since that is what they are written for."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        self.source = source
        self._template = environment.from_string(source)
        self._special_tokens = special_tokens

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> str:
        ours = {
            "messages": messages,
            "add_generation_prompt": True,
            "tools": tools,
            "documents": None,
        }
        if reserved := sorted(variables.keys() & ours.keys()):
            raise invalid("chat_template_kwargs", f"{reserved[0]} cannot be set")
        try:
            return self._template.render({**self._special_tokens, **variables, **ours})
        except (TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise invalid("messages", f"the model's chat template refused them: {error}") from None

    def marks_turns(self, token: str) -> bool:
        """Not every checkpoint calls those special. One that is expected in content does not."""
        if token not in self._history or token.isspace():
            return False
        return not re.search(rf"split\(\s*['\"]{re.escape(token)}", self.source)

    @cached_property
    def _history(self) -> str:
        """What it writes before a conversation's last words."""
        for roles in (("system", "user", "assistant", "user"), ("user", "assistant", "user")):
            try:
                rendered = self.render([{"role": it, "content": "\0"} for it in roles], {})
            except ApiError:
                continue
            return rendered.rpartition("\0")[0]
        return ""


def read_object(path: Path) -> dict[str, Any]:
    try:
        return {k: v for k, v in json.loads(path.read_bytes()).items() if v is not None}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, AttributeError) as error:
        raise TextError(f"cannot read {path}: {error}") from error


def read_settings(folder: Path) -> dict[str, Any]:
    older = read_object(folder / "special_tokens_map.json")
    return older | read_object(folder / "tokenizer_config.json")


def named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    named = {name: value for name, value in settings.items() if name.endswith("_token")}
    contents = {k: v.get("content") if isinstance(v, dict) else v for k, v in named.items()}
    return {name: content for name, content in contents.items() if isinstance(content, str)}


def read_template(folder: Path, settings: dict[str, Any]) -> ChatTemplate | None:
    file = folder / "chat_template.jinja"
    source = file.read_text(encoding="utf-8") if file.exists() else settings.get("chat_template")
    if isinstance(source, list):
        source = next((it["template"] for it in source if it.get("name") == "default"), None)
    try:
        return ChatTemplate(source, named_tokens(settings)) if isinstance(source, str) else None
    except TemplateError as error:
        raise TextError(f"the chat template in {folder} does not compile: {error}") from error


def any_of(words: Iterable[str]) -> str:
    """A pattern for the longest that matches, whose cost does not grow with their number."""
    unique = sorted(set(words))
    branches = [
        re.escape(first) + any_of(it[1:] for it in group)
        for first, group in groupby(filter(None, unique), key=lambda it: it[0])
    ]
    branches += [""] * ("" in unique)
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) or '(?!)'})"


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
