"""One choice's text becoming content and tool calls. The grammar has vouched for its shape."""

import re
import secrets
from collections.abc import Sequence
from dataclasses import replace

from specrelease_runtime.engine.request import Finish
from specrelease_runtime.server.choice import CallPart, Delta
from specrelease_runtime.server.dialects import Dialect
from specrelease_runtime.server.messages import TOOL_NAME

_STRUCTURE = re.compile(r'\\.?|["{}]', re.DOTALL)


class CallReader:
    def __init__(self, dialect: Dialect, names: Sequence[str], *, after_text: bool) -> None:
        """With `after_text`, calls may follow content. Otherwise they start the reply or never."""
        self._openers = [dialect.marker] if dialect.marker else list(map(dialect.head, names))
        self._after_text = after_text and bool(dialect.marker)
        self._head = re.compile(f'\\{{"name": "({TOOL_NAME})", "{dialect.key}": ')
        self._waiting: Delta | None = None
        """Content that may yet turn out to begin a call."""
        self._is_calling = False
        self._between = ""
        self._calls = self._depth = 0
        self._in_arguments = self._in_string = self._escaped = False

    def read(self, delta: Delta) -> Delta:
        if waiting := self._waiting:
            delta = replace(
                delta, text=waiting.text + delta.text, scored=waiting.scored + delta.scored
            )
        self._waiting, text = None, delta.text
        start = 0 if self._is_calling else self._start_of_calls(text)
        if start is None:
            if not delta.finish and self._may_open(text):
                self._waiting = delta
                return Delta(delta.index, "")
            if not self._after_text:
                self._openers = []
            return delta
        self._is_calling = True
        parts = self._parts(text[start:])
        is_whole = delta.finish is Finish.STOP and self._calls and not self._in_arguments
        finish = Finish.TOOL_CALLS if is_whole else delta.finish
        return replace(delta, text=text[:start], calls=parts, finish=finish)

    def _start_of_calls(self, text: str) -> int | None:
        if not self._after_text:
            return 0 if text.startswith(tuple(self._openers)) else None
        return found if (found := text.find(self._openers[0])) >= 0 else None

    def _may_open(self, text: str) -> bool:
        if not self._after_text:
            return any(opener.startswith(text) for opener in self._openers)
        (marker,) = self._openers
        return any(text.endswith(marker[:size]) for size in range(1, len(marker)))

    def _parts(self, text: str) -> tuple[CallPart, ...]:
        parts = []
        while text:
            id_ = name = None
            if not self._in_arguments:
                self._between += text
                if not (head := self._head.search(self._between)):
                    break
                id_, name = f"call_{secrets.token_hex(12)}", head[1]
                text, self._between = self._between[head.end() :], ""
                self._calls += 1
                self._in_arguments = True
            end = self._scan(text)
            parts.append(CallPart(self._calls - 1, text[:end], id_, name))
            text = text[end:]
        return tuple(parts)

    def _scan(self, text: str) -> int:
        """How much of the text belongs to the arguments."""
        start = int(self._escaped)
        self._escaped = False
        for found in _STRUCTURE.finditer(text, start):
            self._escaped = found[0] == "\\"
            if found[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += 1 if found[0] == "{" else -1
                if not self._depth:
                    self._in_arguments = False
                    return found.end()
        return len(text)
