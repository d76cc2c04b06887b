"""How a model is told of tools, and the grammar of its calls.

The model's chat template decides how calls are written. The only real model that has been run with
tools is SmolLM2; the other forms are tested on replies written in them.

- Qwen2.5, Qwen3 and others in the Hermes style: JSON in `<tool_call>` tags.
- Llama 3.1 to 3.3: A reply that is one JSON object with `name` and `parameters`.
- Mistral, with `[TOOL_CALLS]` and a list: That list.
- Any other, such as SmolLM2's: As for Hermes. The server describes the tools in the system turn,
  and writes earlier calls and results as plain turns.
"""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from specrelease_api.wire import Json
from specrelease_pod.serving.errors import invalid
from specrelease_runtime.server.messages import Function
from specrelease_runtime.server.schemas import json_rule

_NO_PARAMETERS = {"type": "object", "additionalProperties": False}
_INSTRUCTIONS = """\
These functions are at hand:
<tools>
{}
</tools>
To call one, write:
<tool_call>
{{"name": NAME, "arguments": JSON_OBJECT}}
</tool_call>"""


@dataclass(frozen=True, slots=True)
class Dialect:
    """A call is `{"name": NAME, KEY: ARGUMENTS}`. The rest is in the grammar's own notation."""

    marker: str
    """What begins the calls. With none, a reply is either one call or text."""
    key: str
    calls: str
    """What follows the marker, with `more` for further calls."""
    more: str = ""
    call_end: str = '"}"'
    end_marker: str = ""
    short_ids: bool = False
    in_template: bool = True
    """Otherwise the template knows nothing of tools, and gets them as plain turns."""

    def head(self, name: str) -> str:
        return f'{{"name": "{name}", "{self.key}": '

    def adapt(
        self, messages: list[Json], tools: list[Json]
    ) -> tuple[list[Json], list[Json] | None]:
        """The messages and tools to give the template."""
        if self.in_template:
            kept = list(map(_with_short_ids, messages)) if self.short_ids else messages
            return kept, tools or None
        turns: list[Json] = []
        for are_results, group in groupby(messages, lambda it: it["role"] == "tool"):
            if are_results:
                results = (f"<tool_response>\n{it['content']}\n</tool_response>" for it in group)
                turns.append({"role": "user", "content": "\n".join(results)})
            else:
                turns += map(_with_calls_as_text, group)
        if tools:
            said = [turns.pop(0)["content"]] if turns[0]["role"] == "system" else []
            said.append(_INSTRUCTIONS.format("\n".join(map(_dumps, tools))))
            turns.insert(0, {"role": "system", "content": "\n\n".join(said)})
        return turns, None

    def rules(
        self,
        functions: Sequence[Function],
        added: Mapping[str, int],
        *,
        required: bool,
        parallel: bool,
        content: str | None,
    ) -> str:
        """`added` has the tokens that a reply may hold besides text, and `content` is the rule for
        a reply with no call, if that is not free."""
        calls = (
            f"{json.dumps(self.head(it.name))} {_arguments(it)} {self.call_end}" for it in functions
        )
        rules = {
            "call": " | ".join(calls),
            "calls": self.calls.format(more=f"({self.more})*" if parallel and self.more else ""),
            "marker": _spellings(self.marker, added),
            "end_marker": _spellings(self.end_marker, added),
        }
        if required or content:
            rules["start"] = "marker calls" + ("" if required else f" | {content}")
        elif self.marker:
            others = ",".join(str(id_) for text, id_ in added.items() if text != self.marker)
            lead = f"(TEXT <[{others}]>)* " if others else ""
            token = f" | TEXT <[{added[self.marker]}]>" if self.marker in added else ""
            rules["start"] = f"{lead}(TEXT | (until_marker{token}) calls)"
            rules["until_marker[lazy]"] = f"TEXT {json.dumps(self.marker)}"
            rules["TEXT"] = "/(?s:.*)/"
        else:
            heads = " | ".join(json.dumps(self.head(it.name)) for it in functions)
            rules["start"] = "calls | TEXT"
            rules["TEXT"] = f"/(?s:.*)/ & ~(({heads}) /(?s:.*)/)"
        return "".join(f"{name}: {rule}\n" for name, rule in rules.items())


_TAGGED = r'"\n" call "\n" end_marker'
HERMES = Dialect(
    "<tool_call>",
    "arguments",
    calls=_TAGGED + " {more}",
    more=r'"\n" marker ' + _TAGGED,
    end_marker="</tool_call>",
)
LLAMA = Dialect("", "parameters", calls="call")
MISTRAL = Dialect(
    "[TOOL_CALLS]",
    "arguments",
    calls='" "? "[" call {more} "]"',
    more='", " call',
    call_end='/(, "id": "[A-Za-z0-9]{9}")?\\}/',
    short_ids=True,
)
PLAIN = replace(HERMES, in_template=False)


def dialect_of(template: str) -> Dialect:
    """By what the template's source writes. An unknown dialect is not mixed with a known one."""
    if not re.search(r"\btools\b", template) or "tool_calls" not in template:
        return PLAIN
    if "<tool_call>" in template and not re.search("<function=|<arg_key>", template):
        return HERMES
    if "[TOOL_CALLS]" in template and "[ARGS]" not in template:
        return MISTRAL
    return LLAMA if '"parameters": ' in template and "ipython" in template else PLAIN


def _arguments(function: Function) -> str:
    schema = function.parameters or _NO_PARAMETERS
    if schema.get("type", "object") != "object":
        raise invalid("tools", f"the parameters of {function.name} must have type object")
    return json_rule("tools", schema | {"type": "object"}, strict=function.strict)


def _spellings(text: str, added: Mapping[str, int]) -> str:
    return json.dumps(text) + (f" | <[{added[text]}]>" if text in added else "")


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _with_calls_as_text(message: Json) -> Json:
    calls = (_dumps(it["function"]) for it in message.get("tool_calls", ()))
    parts = [message["content"], *(f"<tool_call>\n{it}\n</tool_call>" for it in calls)]
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, parts))}


def _with_short_ids(message: Json) -> Json:
    """Mistral's templates refuse any ID that is not of nine letters and digits."""

    def short(id_: str) -> str:
        return hashlib.sha256(id_.encode()).hexdigest()[:9]

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id", ""))}
    calls = [it | {"id": short(it["id"])} for it in message.get("tool_calls", ())]
    return message | ({"tool_calls": calls} if calls else {})
