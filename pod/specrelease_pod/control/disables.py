"""The pod's own disables, kept on disk until the operator has stored them."""

import logging
from collections.abc import Sequence
from pathlib import Path

from specrelease_api.control import LocalDisable
from specrelease_pod.governor.holds import StoredDisables

_MOST_KEPT = 64
_log = logging.getLogger(__name__)


class Disables:
    def __init__(self, folder: Path | None) -> None:
        """With no folder, nothing outlives the process."""
        self._file = folder / "disables.json" if folder else None
        self.stored = StoredDisables()
        try:
            if self._file and self._file.exists():
                self.stored = StoredDisables.model_validate_json(self._file.read_bytes())
        except (OSError, ValueError) as error:
            _log.error("cannot read %s, so earlier disables are lost: %s", self._file, error)

    @property
    def unseen(self) -> tuple[LocalDisable, ...]:
        return self.stored.disables

    def add(self, disables: Sequence[LocalDisable]) -> None:
        for disable in disables:
            code, unseen = disable.cause.reason_code, self.unseen
            latch = self.stored.unseen_latch
            # In a storm, the first causes are the ones that explain it. But a latch must get out.
            is_news = latch is None or latch.cause.trigger is not disable.cause.trigger
            has_room = len(unseen) < _MOST_KEPT or (disable.latches and is_news)
            others = (it for it in self.stored.last_of_each_reason if it.cause.reason_code != code)
            stored = StoredDisables(
                disable_count=disable.number,
                disables=(*unseen, disable) if has_room else unseen,
                last_of_each_reason=(*others, disable),
            )
            self._store(stored)

    def acknowledge(self, disable_count: int) -> None:
        unseen = tuple(it for it in self.unseen if it.number > disable_count)
        if unseen != self.unseen:
            self._store(self.stored.replace(disables=unseen))

    def _store(self, stored: StoredDisables) -> None:
        self.stored = stored
        if not self._file:
            return
        try:
            partial = self._file.with_suffix(".partial")
            partial.write_text(stored.model_dump_json())
            partial.replace(self._file)
        except OSError as error:
            _log.error("cannot write %s, so a restart would lose it: %s", self._file, error)
