"""Reads Kubernetes documents from YAML or JSON, however the file was saved."""

import json
import sys
from pathlib import Path
from typing import Any

import yaml

_SIZE_LIMIT = 1 << 20
_NODE_LIMIT = 100_000
_DEPTH_LIMIT = 64


class UnreadableFile(Exception):
    pass


def read_documents(name: str) -> list[Any]:
    """`-` is standard input. The items of a List count as documents."""
    try:
        with sys.stdin.buffer if name == "-" else Path(name).open("rb") as file:
            raw = file.read(_SIZE_LIMIT + 1)
    except OSError as error:
        raise UnreadableFile(error.strerror) from error
    if len(raw) > _SIZE_LIMIT:
        raise UnreadableFile("it is larger than 1 MiB")
    documents: list[Any] = []
    for document in _parse(raw):
        is_list = isinstance(document, dict) and document.get("kind") == "List"
        documents += (document.get("items") or []) if is_list else [document]
    return [document for document in documents if document is not None]


def _parse(raw: bytes) -> list[Any]:
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UnreadableFile(f"line {line} is not UTF-8; save the file as UTF-8") from error
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, which YAML refuses.
    try:
        for node in yaml.compose_all(text, yaml.SafeLoader):
            _refuse_ambiguous_or_huge(node)
        return list(yaml.safe_load_all(text))
    except yaml.MarkedYAMLError as error:
        where = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = "; the file has no-break spaces" if "\N{NO-BREAK SPACE}" in text else ""
        raise UnreadableFile(f"{where}{error.problem}{hint}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise UnreadableFile(str(error).partition("\n")[0]) from error
    except RecursionError:
        raise UnreadableFile(f"it nests deeper than {_DEPTH_LIMIT} levels") from None


def _refuse_ambiguous_or_huge(root: yaml.Node) -> None:
    """Aliases count each time that they are used, since they are expanded later."""
    stack = [(root, 0)]
    for _ in range(_NODE_LIMIT):
        if not stack:
            return
        node, depth = stack.pop()
        if depth > _DEPTH_LIMIT:
            raise UnreadableFile(f"it nests deeper than {_DEPTH_LIMIT} levels")
        if isinstance(node, yaml.SequenceNode):
            stack += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                if (name := str(key.value)) in seen:
                    raise UnreadableFile(f"line {key.start_mark.line + 1}: {name} is given twice")
                seen.add(name)
                stack.append((value, depth + 1))
    raise UnreadableFile(f"a document holds more than {_NODE_LIMIT} values")
