"""A container's variables, as the kubelet and a shell put them into its command."""

import re
from collections.abc import Iterable

from specrelease_api.pod import GROUP_SIZE_VARIABLE, GROUP_VARIABLES
from specrelease_api.wire import Json

_MARK = "\0"  # No argument can hold it.
_REFERENCE = re.compile(f"{_MARK}([^{_MARK}]*){_MARK}")
_KUBELETS = re.compile(r"\$\$|\$\(([A-Za-z_][\w.-]*)\)")


class Variables:
    """One whose value is in the manifest becomes that value. Any other stays a reference."""

    def __init__(self, container: Json, group_size: int = 0) -> None:
        self._values: dict[str, str] = {}
        if group_size > 1:
            self._values = {it: _reference(it) for it in GROUP_VARIABLES}
            self._values[GROUP_SIZE_VARIABLE] = str(group_size)
        self._has_more = bool(container.get("envFrom"))
        for it in container.get("env", ()):
            is_known = "valueFrom" not in it
            value = self.expanded(it.get("value", "")) if is_known else _reference(it["name"])
            self._values[it["name"]] = value

    def get(self, name: str) -> str | None:
        return self._values.get(name, _reference(name) if self._has_more else None)

    def expanded(self, text: str) -> str:
        def value(found: re.Match[str]) -> str:
            known = self.get(found[1]) if found[1] else "$"
            return found[0] if known is None else known

        return _KUBELETS.sub(value, text)

    def holding(self, value: str) -> str | None:
        """The name of a variable that has just this value."""
        if found := _REFERENCE.fullmatch(value):
            return found[1]
        return next((name for name, it in self._values.items() if it == value), None)


def referred_to(words: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name for word in words for name in _REFERENCE.findall(word)))


def spelt(word: str) -> str:
    return _REFERENCE.sub(r"$(\1)", word)


def _reference(name: str) -> str:
    return f"{_MARK}{name}{_MARK}"
