"""Chat templates. They come with a checkpoint, so they run in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from specrelease_pod.serving.errors import invalid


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

    def render(self, messages: Sequence[Mapping[str, str]], variables: Mapping[str, Any]) -> str:
        ours = {
            "messages": messages,
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
        }
        if reserved := sorted(variables.keys() & ours.keys()):
            raise invalid("chat_template_kwargs", f"{reserved[0]} cannot be set")
        try:
            return self._template.render({**self._special_tokens, **variables, **ours})
        except (TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise invalid("messages", f"the model's chat template refused them: {error}") from None


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
