"""Refuses a chat of a shape that llama.cpp cannot read.

llama.cpp answers one with 500, which would let any client make its pods fail, and writes the
faulty message to its log.
"""

from collections.abc import Iterator

from specrelease_api.wire import Json, within
from specrelease_pod.serving.errors import invalid

_ANTHROPIC = ("/messages", "/messages/count_tokens")
_OPTIONAL_TEXTS = ("name", "tool_call_id", "reasoning_content")


def check_chat(path: str, request: Json) -> None:
    """Raises ApiError."""
    is_openai = path.endswith("/chat/completions")
    if not is_openai and not path.endswith(_ANTHROPIC):
        return
    for at, message in _objects("messages", request.get("messages")):
        _need_text(at, message, "role")
        if is_openai:
            _check_message(at, message)
    if is_openai and request.get("tools") is not None:
        _check_functions("tools", request["tools"])


def _check_message(at: str, message: Json) -> None:
    for name in _OPTIONAL_TEXTS:
        if name in message:
            _need_text(at, message, name)
    if isinstance(content := message.get("content"), list):
        for where, part in _objects(f"{at}.content", content):
            if part.get("type") == "text":
                _need_text(where, part, "text")
    if calls := message.get("tool_calls"):
        _check_functions(f"{at}.tool_calls", calls, "arguments")


def _check_functions(at: str, listed: object, needed: str = "name") -> None:
    for where, it in _objects(at, listed):
        if it.get("type") != "function":
            raise invalid(f"{where}.type", f"{where}.type must be function")
        function, where = within(it, "function"), f"{where}.function"
        _need_text(where, function, "name")
        if needed not in function:
            raise invalid(f"{where}.{needed}", f"{where}.{needed} is missing")
        if needed == "name" and "description" in function:
            _need_text(where, function, "description")


def _objects(at: str, listed: object) -> Iterator[tuple[str, Json]]:
    if not isinstance(listed, list) or not all(isinstance(it, dict) for it in listed):
        raise invalid(at, f"{at} must be a list of objects")
    return ((f"{at}[{index}]", it) for index, it in enumerate(listed))


def _need_text(at: str, fields: Json, name: str) -> None:
    if not isinstance(fields.get(name), str):
        raise invalid(f"{at}.{name}", f"{at}.{name} must be a string")
