"""Reads Kubernetes documents from YAML or JSON, however the file was saved."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from specrelease_evidence.records import UnreadableData, decoded

_SIZE_LIMIT = 1 << 20
_NODE_LIMIT = 100_000
_DEPTH_LIMIT = 64
_HINTS = {
    "\N{NO-BREAK SPACE}": "the file has no-break spaces",
    "(?m)^```": "remove the Markdown fence, which kubectl refuses too",
    "(?m)^ *\t": "indent with spaces, not tabs",
}
_TAGS_OUTSIDE_JSON = {f"tag:yaml.org,2002:{it}" for it in ("binary", "omap", "pairs", "set")}


class _Loader(yaml.SafeLoader):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """PyYAML lets any error of a tag's conversion through, with no place."""
        try:
            value = super().construct_object(node, deep)
            if isinstance(value, int):
                str(value)  # In hexadecimal, a number may have more digits than Python will print.
            return value
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            kind = node.tag.rpartition(":")[2]
            raise UnreadableData(f"{_line(node)}: the value is not a valid {kind}") from None


# JSON and kubectl read 1e-3 as a number, and PyYAML as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d{1,2}$"), "-+0123456789"
)


def read_documents(name: str) -> list[Any]:
    """`-` is standard input. The items of a List count as documents."""
    try:
        with sys.stdin.buffer if name == "-" else Path(name).open("rb") as file:
            raw = file.read(_SIZE_LIMIT + 1)
    except OSError as error:
        raise UnreadableData(error.strerror) from error
    if len(raw) > _SIZE_LIMIT:
        raise UnreadableData("it is larger than 1 MiB")
    return list(_unlisted(_parse(raw)))


def _unlisted(documents: list[Any]) -> Iterator[Any]:
    for document in documents:
        if isinstance(document, dict) and document.get("kind") == "List":
            if not isinstance(items := document.get("items"), list | None):
                raise UnreadableData("items: a List's items must be a list of documents")
            yield from _unlisted(items or [])
        elif document is not None:
            yield document


def _parse(raw: bytes) -> list[Any]:
    text = decoded(raw)
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, which YAML refuses.
    try:
        for node in yaml.compose_all(text, _Loader):
            _refuse_ambiguous_or_huge(node)
        return list(yaml.load_all(text, _Loader))
    except yaml.MarkedYAMLError as error:
        where = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = next((f"; {it}" for sign, it in _HINTS.items() if re.search(sign, text)), "")
        raise UnreadableData(f"{where}{error.problem}{hint}") from error
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise UnreadableData(str(error).partition("\n")[0]) from error
    except RecursionError:
        raise UnreadableData(f"it nests deeper than {_DEPTH_LIMIT} levels") from None


def _line(node: yaml.Node) -> str:
    return f"line {node.start_mark.line + 1}"


def _refuse_ambiguous_or_huge(root: yaml.Node) -> None:
    """Aliases count each time that they are used, since they are expanded later."""
    stack = [(root, 0)]
    for _ in range(_NODE_LIMIT):
        if not stack:
            return
        node, depth = stack.pop()
        if depth > _DEPTH_LIMIT:
            raise UnreadableData(f"it nests deeper than {_DEPTH_LIMIT} levels")
        if node.tag in _TAGS_OUTSIDE_JSON:
            raise UnreadableData(f"{_line(node)}: remove the tag !!{node.tag.rpartition(':')[2]}")
        if isinstance(node, yaml.SequenceNode):
            stack += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    advice = "if it is a template's {{ variable }}, fill that in first"
                    raise UnreadableData(f"{_line(key)}: a key must be text; {advice}")
                if (name := key.value) in seen:
                    raise UnreadableData(f"{_line(key)}: {repr(name)[1:-1]} is given twice")
                seen.add(name)
                stack.append((value, depth + 1))
    raise UnreadableData(f"a document holds more than {_NODE_LIMIT} values")
