"""A schema's fields as a table."""

import json
import re
from collections.abc import Iterator

from specrelease_api.wire import Json

_INTERNAL = re.compile(r"status\.(ledger|unwrittenEvents)|LogEntry\.report\.")


def field_table(schema: Json, section: str) -> str:
    head = "| Field | Type | Default | Meaning |", "| --- | --- | --- | --- |"
    return "\n".join((*head, *_rows(schema, section, "", {})))


def _rows(node: Json, section: str, path: str, seen: dict[str, str]) -> Iterator[str]:
    """An object that comes twice in a section is spelled out once."""
    for name, field in node["properties"].items():
        if _INTERNAL.match(f"{section}.{path}{name}"):
            continue
        inner, is_input = field.get("items", field), section.startswith("spec")
        prefix = f"{path}{name}{'[]' * ('items' in field)}"
        shape = json.dumps(inner.get("properties"))
        first = seen.setdefault(shape, prefix) if "properties" in inner else prefix
        default = field.get("default") if is_input and "properties" not in inner else None
        label = f"`{path}{name}`"
        cells = (
            f"**{label}**" if is_input and name in node.get("required", ()) else label,
            _type(field) if first == prefix else f"as `{first}`",
            "" if default in (None, []) else f"`{json.dumps(default).replace(chr(34), '')}`",
            field["description"],
        )
        yield f"| {' | '.join(cells)} |"
        if "properties" in inner and first == prefix:
            yield from _rows(inner, section, f"{prefix}.", seen)


def _type(field: Json) -> str:
    if "items" in field:
        return f"list of {_type(field['items'])}"
    if "enum" in field:
        return ", ".join(f"`{it}`" for it in field["enum"])
    words = [field.get("format") or field.get("type", "integer or percentage")]
    for bound, strict, loose in (("minimum", "above", "from"), ("maximum", "below", "up to")):
        if bound in field:
            is_strict = field.get(f"exclusive{bound.title()}")
            words.append(f"{strict if is_strict else loose} {field[bound]:,.10g}")
    return " ".join(words)
