"""Docstrings as Markdown. They are read from the source, so no module is imported for its words.

A docstring's first paragraph is for whoever reads the code, and the rest is the rule that a page
prints. A list of `- term: meaning` there can become a table.
"""

import ast
import re
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

from hack.scripts.pages.markdown import table


def rule(where: str, *head: str) -> str:
    """Of `module` or `module:Class`. With a `head`, its list is a table."""
    return "\n\n".join(
        table(head, _items(it)) if head and it.startswith("- ") else it for it in _paragraphs(where)
    )


def terms(where: str) -> list[list[str]]:
    return [item for it in _paragraphs(where) if it.startswith("- ") for item in _items(it)]


def attribute_docs(where: str) -> dict[str, str]:
    return {
        ast.unparse(node.targets[0]): ast.literal_eval(after.value)
        for node, after in pairwise(_node(where).body)
        if isinstance(node, ast.Assign) and isinstance(after, ast.Expr)
    }


def _items(paragraph: str) -> list[list[str]]:
    return [it.split(": ", 1) for it in re.split(r"(?m)^- ", paragraph)[1:]]


def _paragraphs(where: str) -> list[str]:
    _, *paragraphs = (ast.get_docstring(_node(where)) or "").split("\n\n")
    if not paragraphs:
        raise LookupError(f"the docstring of {where} has nothing after its summary")
    return paragraphs


def _node(where: str) -> ast.Module | ast.ClassDef:
    module, _, name = where.partition(":")
    if not (spec := find_spec(module)) or not spec.origin:
        raise LookupError(f"there is no module {module}")
    tree = ast.parse(Path(spec.origin).read_text())
    return {it.name: it for it in tree.body if isinstance(it, ast.ClassDef)}[name] if name else tree
