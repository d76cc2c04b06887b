"""What stands in for a registry: which Python source an image holds, and its digest."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from specrelease_sandbox.home import Home, locked

_TAG = re.compile(r":[^:/]+$")


@dataclass(frozen=True)
class Pulled:
    image_id: str
    source: list[Path]
    """Folders that come first on Python's path. An image that nobody pushed has none."""


class Registry:
    def __init__(self, home: Home) -> None:
        self._file = home.run / "images.json"

    def push(self, image: str, source: Sequence[Path]) -> str:
        """Returns the digest. One that the tag had before keeps its own source."""
        folders = [str(folder.resolve()) for folder in source]
        digest = _digest(folders)
        with locked(self._file.with_suffix(".lock")):
            stored = self._read()
            stored["tags"][_tagged(image)], stored["sources"][digest] = digest, folders
            (draft := self._file.with_suffix(".new")).write_text(json.dumps(stored))
            draft.replace(self._file)
        return digest

    def pull(self, image: str) -> Pulled:
        name, _, digest = image.partition("@")
        stored = self._read()
        digest = digest or str(stored["tags"].get(_tagged(name), _digest(_tagged(name))))
        source = [Path(folder) for folder in stored["sources"].get(digest, [])]
        return Pulled(f"{_TAG.sub('', name)}@{digest}", source)

    def _read(self) -> dict[str, dict[str, Sequence[str]]]:
        if not self._file.exists():
            return {"tags": {}, "sources": {}}
        return dict(json.loads(self._file.read_text()))


def _tagged(name: str) -> str:
    return name if _TAG.search(name) else f"{name}:latest"


def _digest(content: object) -> str:
    return f"sha256:{hashlib.sha256(json.dumps(content).encode()).hexdigest()}"
