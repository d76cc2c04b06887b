"""The turns and tools of a chat's body, and how templates expect them."""

import contextlib
from typing import ClassVar, Literal

from pydantic import Field
from pydantic_core import from_json

from specrelease_api.wire import Json
from specrelease_pod.serving.errors import invalid
from specrelease_runtime.server.body import Body, List

TOOL_NAME = r"[A-Za-z0-9_.:/-]{1,128}"


class Function(Body):
    name: str = Field(pattern=f"^{TOOL_NAME}$")
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class Tool(Body):
    labels = ("cache_control",)

    type: Literal["function"]
    function: Function

    def for_template(self) -> Json:
        return self.model_dump(exclude_unset=True)


class CalledFunction(Body):
    labels = ("parsed_arguments",)

    name: str
    arguments: str | Json = "{}"


class ToolCall(Body):
    labels = ("index",)

    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction

    def for_template(self) -> Json:
        """Templates take the arguments as a value. Those of a call that was cut short stay text."""
        arguments = self.function.arguments or {}
        if isinstance(arguments, str):
            with contextlib.suppress(ValueError):
                arguments = from_json(arguments)
        function = {"name": self.function.name, "arguments": arguments}
        return {"id": self.id, "type": self.type, "function": function}


class TextPart(Body):
    labels = ("cache_control",)

    type: Literal["text"]
    text: str


class ChatMessage(Body):
    # What clients leave in a reply when they send it back as history.
    neutral: ClassVar = {"refusal": ("",)}
    labels = ("annotations", "cache_control", "parsed")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | List[TextPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: List[ToolCall] = Field(default_factory=list)
    tool_call_id: str | None = None

    def for_template(self) -> Json:
        if self.role != "assistant" and (self.content is None or self.tool_calls):
            raise invalid("messages", f"a {self.role} message has content, and no tool_calls")
        content = self.content or ""
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        role = "system" if self.role == "developer" else self.role
        rest = {
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [call.for_template() for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
        }
        return {"role": role, "content": text} | {name: it for name, it in rest.items() if it}
