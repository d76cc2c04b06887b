"""A client's JSON schemas, within limits, as rules of a grammar.

A new schema is first compiled in a process of its own, at a low priority, since a few bytes can
keep the compiler busy for ever or crash it. The engine then compiles it on another thread while
other requests decode, and keeps recent grammars, apart for each salt. A schema that passes
llguidance's own bounds on the work for one token gets `schema_too_complex` in mid-reply, at a place
that can depend on K.
"""

import hashlib
import json
import re
import subprocess
import sys
from typing import Any, Literal

from pydantic import Field

from specrelease_api.wire import Json
from specrelease_pod.serving.errors import ApiError, invalid, unavailable
from specrelease_runtime import grammar
from specrelease_runtime.server.body import Body

MAX_GRAMMAR_BYTES = 128 << 10
MAX_SCHEMA_DEPTH = 48
_TRIAL_PATIENCE_SECONDS = 30
_MOST_PASSED = 4096
# One line, as models write it. Given free white space, a model may write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# To force text is to tokenize it again for every row, at a cost that grows with its length.
_HEADER = '%llguidance {"no_forcing": true}\n'
_PLACE = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?")


class JsonSchema(Body):
    labels = ("name", "description")

    body: Json = Field({}, alias="schema")
    strict: bool = True


class ResponseFormat(Body):
    """The reply that each `type` gets.

    - `text`: Any text, as with no `response_format`.
    - `json_object`: Any JSON object.
    - `json_schema`: A value of `json_schema.schema`. A keyword that cannot be enforced, such as
      `uniqueItems` or `not`, gets 400, unless `strict` is false.

    JSON is written on one line, with properties in the schema's order. The schema is not added to
    the prompt, so describe it there. `max_tokens` or a stop can still cut a value short.
    `ignore_eos` and `min_tokens` are refused beside a schema or a tool.
    """

    type: Literal["json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def rule(self) -> str:
        if self.type == "json_object":
            return json_rule("response_format", {"type": "object"}, strict=True)
        if self.json_schema is None:
            raise invalid("response_format", "type json_schema needs a json_schema")
        return json_rule("response_format", self.json_schema.body, strict=self.json_schema.strict)


def json_rule(param: str, schema: Json, *, strict: bool) -> str:
    """Unless `strict`, keywords that cannot be enforced are passed over."""
    _check_depth(param, schema)
    options = _LAYOUT | {"lenient": not strict, "coerce_one_of": not strict}
    return "%json " + json.dumps(schema | {"x-guidance": options}, separators=(",", ":"))


def source_of(param: str, rules: str) -> str:
    if len(rules) > MAX_GRAMMAR_BYTES:
        raise _too_complex(param, f"a request's schemas may have {MAX_GRAMMAR_BYTES} bytes in all")
    return _HEADER + rules


class Trials:
    """A few bytes of schema can take the compiler for ever, or crash it. So each new grammar is
    compiled first in a process of its own."""

    def __init__(self) -> None:
        self._passed: set[bytes] = set()

    def run(self, param: str, source: str, salt: str) -> None:
        if (key := hashlib.sha256(f"{salt}\0{source}".encode()).digest()) in self._passed:
            return
        try:
            trial = subprocess.run(
                [sys.executable, "-P", "-m", grammar.__name__],
                input=source.encode(),
                capture_output=True,
                timeout=_TRIAL_PATIENCE_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise unavailable("no time was left to compile a schema") from None
        if trial.returncode:
            limits = f"{grammar.TRIAL_SECONDS} seconds and {grammar.TRIAL_BYTES >> 20} MiB"
            raise _too_complex(param, f"a request's schemas must compile within {limits}")
        if trial.stdout:
            why = _PLACE.sub("", trial.stdout.decode().partition("\n")[0])[:256]
            why = "no value satisfies it" if why.startswith("NoExtension") else why
            raise invalid(param, f"a schema cannot be enforced: {why}")
        if len(self._passed) >= _MOST_PASSED:
            self._passed.clear()
        self._passed.add(key)


def _check_depth(param: str, schema: Json) -> None:
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        members = (it for one in level for it in (one.values() if isinstance(one, dict) else one))
        if not (level := [it for it in members if isinstance(it, dict | list)]):
            return
    raise _too_complex(param, f"a schema's JSON may be {MAX_SCHEMA_DEPTH} levels deep")


def _too_complex(param: str, message: str) -> ApiError:
    return ApiError(400, "schema_too_complex", message, param)
