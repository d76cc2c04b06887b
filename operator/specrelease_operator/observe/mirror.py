"""One release's objects of one kind, as lists, watches and answers have told of them.

Those three arrive in any order, so the highest resource version of each name wins.
"""

from pydantic_core import from_json, to_json

from specrelease_api.wire import Json
from specrelease_operator.cluster import without_managers


class Mirror:
    def __init__(self) -> None:
        self._items: dict[str, bytes] = {}
        """As JSON, which takes a fifth of the memory and none of the collector's time."""
        self._versions: dict[str, int] = {}
        """Also of those that have gone."""
        self._listed_at = 0

    @property
    def items(self) -> list[Json]:
        return [from_json(item) for _, item in sorted(self._items.items())]

    def take(self, item: Json) -> bool:
        """Whether it is news."""
        name, version = item["metadata"]["name"], int(item["metadata"]["resourceVersion"])
        if version <= self._known_at(name):
            return False
        self._items[name], self._versions[name] = _slim(item), version
        return True

    def drop(self, name: str, version: int) -> bool:
        """Likewise. The answer to a write that ends an object may have this same version."""
        if version < self._known_at(name):
            return False
        self._versions[name] = version
        return self._items.pop(name, None) is not None

    def take_list(self, items: list[Json], version: int) -> None:
        if version < self._listed_at:  # etcd was restored, and what seems later never happened.
            self._versions = {}
        later = {name: it for name, it in self._versions.items() if it > version}
        listed = {it["metadata"]["name"]: it for it in items if it["metadata"]["name"] not in later}
        kept = {name: it for name, it in self._items.items() if name in later}
        self._items = {name: _slim(it) for name, it in listed.items()} | kept
        self._versions = {n: int(it["metadata"]["resourceVersion"]) for n, it in listed.items()}
        self._versions |= later
        self._listed_at = version

    def _known_at(self, name: str) -> int:
        return max(self._listed_at, self._versions.get(name, 0))


def _slim(item: Json) -> bytes:
    """Managed fields are nearly half of an object."""
    return to_json(without_managers(item))
