"""docs/commands.md: every verb's help, and the fields of an evaluation's design."""

import inspect
import re
from collections.abc import Iterator
from enum import Enum
from typing import Any, get_args

import yaml
from typer.main import get_command

from hack.scripts.pages.fields import field_table
from hack.scripts.pages.markdown import document, table, wrapped
from specrelease_api.schema import schema_of
from specrelease_cli.main import app
from specrelease_cli.place import Place
from specrelease_evidence.evaluation.design import MOST_CELLS, MOST_REQUESTS, Design

_FLAGS = ("| Argument or flag | Default | Meaning |", "| --- | --- | --- |")
_DESIGNS = "Evaluation designs"


def page() -> str:
    root: Any = get_command(app)
    shared = _place_flags(root.commands["status"])
    parts = ["# Commands", _help(root.help), _table(root, [*shared, *root.params])]
    parts.append(_contents(root))
    for name, verb in root.commands.items():
        parts += _sections(verb, name)
    return document(*filter(None, [*parts, *_designs()]))


def _contents(root: Any) -> str:
    panels: dict[str, list[str]] = {}
    for name, verb in root.commands.items():
        panels.setdefault(verb.rich_help_panel, []).append(f"[{name}](#{name})")
    panels["Files"] = [f"[{_DESIGNS}](#{_DESIGNS.lower().replace(' ', '-')})"]
    return table(("Purpose", "Verbs"), ((it, ", ".join(links)) for it, links in panels.items()))


def _sections(verb: Any, path: str) -> Iterator[str]:
    below, shared = getattr(verb, "commands", {}), _place_flags(verb)
    own = [it for it in verb.params if it not in shared]
    words = [_argument(it) for it in own if not _is_flag(it)]
    words += [_flag(verb, it) for it in own if _is_flag(it) and it.required]
    words += ["VERB"] * bool(below) + ["[-n NAMESPACE]"] * bool(shared)
    words += ["[FLAGS]"] * any(_is_flag(it) and not it.required for it in own)
    yield f"{'#' * (2 + path.count(' '))} {path}"
    yield f"```text\n{' '.join(['specrelease', path, *words])}\n```"
    yield from (_help(verb.help), _table(verb, own), _help(verb.epilog))
    for name, it in below.items():
        yield from _sections(it, f"{path} {name}")


def _place_flags(verb: Any) -> list[Any]:
    """kubectl's three, which are listed once. A verb with only some of them has its own."""
    found = [it for it in verb.params if it.name in Place._fields]
    return found if len(found) == len(Place._fields) else []


def _help(text: str | None) -> str:
    """Help is Markdown, in which a bold line of its own stands for a heading."""
    return re.sub(r"(?m)^\*\*([^*]+)\*\*$", r"### \1", inspect.cleandoc(text or ""))


def _table(verb: Any, parameters: list[Any]) -> str:
    rows = []
    for it in parameters:
        label = _flag(verb, it) if _is_flag(it) else _argument(it).strip("[]")
        variable = it.envvar and f"Also `${it.envvar}`."
        meaning = " ".join(filter(None, (it.help, _range(it), variable)))
        rows.append(f"| `{label}` | {_default(it)} | {meaning} |")
    return "\n".join((*_FLAGS, *rows)) if rows else ""


def _is_flag(parameter: Any) -> bool:
    return bool(parameter.opts[0].startswith("-"))


def _argument(parameter: Any) -> str:
    word = (parameter.metavar or parameter.name.upper()).strip("[]") + "..." * (parameter.nargs < 0)
    return str(word if parameter.required else f"[{word}]")


def _flag(verb: Any, parameter: Any) -> str:
    names = ", ".join([*sorted(parameter.opts, key=len), *parameter.secondary_opts])
    if parameter.is_flag:
        return names
    declared = inspect.signature(verb.callback).parameters.get(parameter.name)
    choices = r"\|".join(_choices(declared and declared.annotation))
    return f"{names} {parameter.metavar or choices or parameter.name.upper()}"


def _choices(annotation: Any) -> list[str]:
    if isinstance(annotation, type) and issubclass(annotation, Enum):
        return [it.value for it in annotation]
    return [choice for inner in get_args(annotation) for choice in _choices(inner)]


def _range(parameter: Any) -> str:
    bounds = (("from", parameter.min), ("up to", parameter.max))
    words = " ".join(f"{word} {bound:,}" for word, bound in bounds if bound is not None)
    return words and f"{words.capitalize()}."


def _default(parameter: Any) -> str:
    default = parameter.default
    if parameter.required:
        return "required"
    if parameter.secondary_opts:
        return "on" if default else "off"
    return "" if default is None or default is False or default == "" else f"`{default}`"


def _designs() -> Iterator[str]:
    schema = schema_of(Design)
    limits = f"It may have {MOST_CELLS} cells, and {MOST_REQUESTS:,} requests for each policy."
    bold = "A field in bold is required wherever its parent is given."
    yield f"## {_DESIGNS}"
    yield wrapped(f"{schema['description']} {limits} {bold} This is the default matrix:")
    matrix = [
        {"role": it.role.value, "arrivals": [one.to_json() for one in it.arrivals]}
        for it in Design().matrix
    ]
    text = yaml.safe_dump({"matrix": matrix}, sort_keys=False, default_flow_style=None)
    yield f"```yaml\n{text}```"
    yield field_table(schema, "spec")  # As in a spec, with defaults.
