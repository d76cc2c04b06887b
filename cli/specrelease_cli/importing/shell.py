"""The words of one plain shell command. `shlex` would forget which `$` was in which quotes."""

import re
from functools import partial

from specrelease_cli.errors import CliError
from specrelease_cli.importing.variables import Variables, referred_to

_NAME = r"\$(?:(?P<bare>[A-Za-z_]\w*)|\{(?P<braced>[A-Za-z_]\w*)\})"
_OUTSIDE = re.compile(
    rf"""(?P<joined>\\\n)|(?P<space>[ \t]+)|\\(?P<escaped>.)|'(?P<single>[^']*)'"""
    rf"""|"(?P<double>(?:\\.|[^"\\])*)"|{_NAME}|(?P<plain>[^\s\\'"$`;&|<>()*?~{{}}]+)""",
    re.DOTALL,
)
_INSIDE = re.compile(rf"""\\\n|\\(?P<escaped>[$`"\\])|{_NAME}|(?P<other>`|\$[^\s"]|\$$)""")
_END = re.compile(r"[ \t]*;?(?:\s+(?:#[^\n]*)?)*+")


def split(text: str, variables: Variables, *, assigned_in: str) -> list[str]:
    """`assigned_in` is the script before it, where a variable may have got another value."""

    value_of = partial(_value, variables, assigned_in)

    def inside(found: re.Match[str]) -> str:
        if found["other"]:
            raise _refusal(f"only a shell can work out {found['other']!r}")
        return value_of(found) if found["bare"] or found["braced"] else found["escaped"] or ""

    words: list[str | None] = [None]
    at = 0
    while not _END.fullmatch(text, at):
        if not (found := _OUTSIDE.match(text, at)) or (words[-1] is None and text[at] == "#"):
            raise _refusal(f"it is not one plain command, at {text[at]!r}")
        at, kind = found.end(), found.lastgroup or ""
        if kind in ("bare", "braced"):
            value, before = value_of(found), next(filter(None, reversed(words)), "")
            if words[-1] is None and referred_to([value]) and not before.startswith("-"):
                raise _refusal(f"{found[0]} may stand for any number of arguments")
            first, *rest = re.split(r"\s+", value)
            words[-1] = (words[-1] or "") + first if first else words[-1]
            words += [it or None for it in rest]
        elif kind == "space":
            words.append(None)
        elif kind != "joined":
            part = _INSIDE.sub(inside, found[kind]) if kind == "double" else found[kind]
            words[-1] = (words[-1] or "") + part
    return [word for word in words if word is not None]


def _value(variables: Variables, assigned_in: str, found: re.Match[str]) -> str:
    name = found["bare"] or found["braced"]
    value = variables.get(name)
    if value is None or re.search(rf"\b{name}=|\b(read|for)\b.*\b{name}\b", assigned_in):
        raise _refusal(f"${name} does not come from the container's env")
    return value


def _refusal(why: str) -> CliError:
    return CliError(f"the engine's command cannot be read: {why}; write its arguments out")
