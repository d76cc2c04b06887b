"""Confines a PromQL query to one namespace, by adding a matcher to each of its selectors.

The text is kept as written, since parsers for Python lose escapes when they print a query. What is
not recognised is refused, so that no dialect can read a selector where none was seen here.
"""

import re

# Dialects disagree on whether a backslash can escape the end of a raw string.
_STRING = r""" (?: "(?:[^"\\\n]|\\.)*" | '(?:[^'\\\n]|\\.)*' | `[^`]*+(?<!\\)` ) """
_LABEL = rf"(?: [a-z_]\w*+ | {_STRING} )"
_LABELS = rf"\s* \( \s* (?: {_LABEL} \s* (?: , \s* | (?=\)) ) )* \)"
_MATCHER = rf"({_LABEL}) \s* (?: (=~|!~|!=|=) \s* ({_STRING}) \s* )?"
_GROUPING = rf"(?: by | without ) {_LABELS}"
_FLAGS = re.VERBOSE | re.IGNORECASE | re.ASCII

_STRING_OR_COMMENT = re.compile(rf"({_STRING}) | \#[^\r\n]*", _FLAGS)
_OPERAND = re.compile(
    rf"""\s* (?:
        {_STRING} | [\d.][\w.]*+ | (?:inf|nan)(?![\w:]) | \)
      | (?P<opening> [-+(] | (?!info\b) [a-z_]\w*+ (?: \s+ {_GROUPING} )? \s* \( )
      | (?P<metric> [a-z_:][\w:]*+ | (?=\{{) )
        (?: \s* \{{ (?P<matchers> \s* (?: {_MATCHER} (?: , \s* | (?=\}}) ) )* ) \}} )?
    )""",
    _FLAGS,
)
_AFTER_OPERAND = re.compile(
    rf"""\s* (?:
        (?P<closing> \) | \[ [\w\s.:]*+ \] | {_GROUPING} )
      | [,@] | offset(?![\w:])
      | (?: [-+*/%^] | [=!]= | [<>]=? | (?:and|or|unless|atan2)(?![\w:]) )
        (?: \s* bool(?![\w:]) )?
        (?: \s* (?:on|ignoring) {_LABELS}
            (?: \s* group_(?:left|right)(?![\w:]) (?:{_LABELS})? )? )?
    )""",
    _FLAGS,
)
_QUOTED_CHARACTERS = 30


class CannotConfine(Exception):
    pass


def confine(query: str, namespace: str) -> str:
    text = _STRING_OR_COMMENT.sub(lambda it: it[1] or " ", query).strip()
    parts, at, wants_operand = [], 0, True
    while at < len(text):
        token = (_OPERAND if wants_operand else _AFTER_OPERAND).match(text, at)
        if token is None or not token[0].strip():
            raise CannotConfine(f"it is not plain PromQL at {text[at:][:_QUOTED_CHARACTERS]!r}")
        is_selector = wants_operand and token["metric"] is not None
        parts.append(_selector(token, namespace) if is_selector else token[0])
        wants_operand = bool(token["opening"]) if wants_operand else not token["closing"]
        at = token.end()
    return "".join(parts).strip()


def _selector(token: re.Match[str], namespace: str) -> str:
    matchers = token["matchers"] or ""
    for label, operator, value in re.findall(_MATCHER, matchers, _FLAGS):
        # Left to match nothing, it would make `... or vector(0)` a check that cannot fail.
        is_wanted = label.strip("\"'`") == "namespace" and operator in ("=", "=~")
        if is_wanted and value[1:-1] != namespace:
            raise CannotConfine(f"it asks for the namespace {value[:_QUOTED_CHARACTERS]}")
    return f' {token["metric"]}{{namespace="{namespace}",{matchers}}}'
