"""Prints for a program, or for a person: in colour on a terminal, and plain in a pipe."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import yaml
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from specrelease_api.wire import Json
from specrelease_cli.options import Format
from specrelease_cli.text import printable

_UNWRAPPED = 10_000
_TONES = {
    "green": ("Promoted", "Pass", "Passed", "PromotedByHand", "Met"),
    "yellow": ("Pending", "Certifying", "Canary", "Inconclusive", "Unavailable"),
    "red": ("Disabled", "RolledBack", "Rejected", "Fail", "Failed", "Breached"),
}


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> Any:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def print_documents(form: Format, *documents: Json, in_stream: bool = False) -> None:
    if form is Format.JSON:
        text = "".join(json.dumps(it, indent=2) + "\n" for it in documents)
    else:
        text = yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, explicit_start=in_stream)
    print(text, end="", flush=True)


def print_view(view: RenderableType) -> None:
    if (console := Console()).is_terminal:
        console.print(view)
        return
    console.width = _UNWRAPPED
    lines = console.render_lines(view, pad=False)
    print(*("".join(part.text for part in line).rstrip() for line in lines), sep="\n", flush=True)


def plain(value: object, style: str = "") -> Text:
    return (
        value
        if isinstance(value, Text)
        else Text(printable("-" if value is None else value), style)
    )


def toned(word: str | None) -> Text:
    return plain(word, next((tone for tone, words in _TONES.items() if word in words), ""))


def fields(rows: Iterable[tuple[str, object]]) -> Table:
    """Without those that have nothing to say."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, value in rows:
        if value:
            grid.add_row(label and f"{label}:", plain(value))
    return grid


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> RenderableType:
    """After a blank line, and nothing if it has no rows. Only its last column wraps."""
    grid = Table(box=None, pad_edge=False)
    for heading in headings:
        grid.add_column(heading.upper(), overflow="fold", no_wrap=heading is not headings[-1])
    for row in rows:
        grid.add_row(*map(plain, row))
    return Padding(grid, (1, 0, 0, 0), expand=False) if grid.rows else Group()
