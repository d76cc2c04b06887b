"""The pod's own disables, kept on disk until the operator has stored them."""

import logging
from collections.abc import Sequence
from pathlib import Path

from pydantic import NonNegativeInt

from specrelease_api.control import LocalDisable
from specrelease_api.wire import Value

_MOST_KEPT = 64
_log = logging.getLogger(__name__)


class _Stored(Value):
    disable_count: NonNegativeInt = 0
    disables: tuple[LocalDisable, ...] = ()
    last_of_each_reason: tuple[LocalDisable, ...] = ()


class Disables:
    def __init__(self, folder: Path | None) -> None:
        """With no folder, nothing outlives the process."""
        self._file = folder / "disables.json" if folder else None
        self._stored = _Stored()
        try:
            if self._file and self._file.exists():
                self._stored = _Stored.model_validate_json(self._file.read_bytes())
        except (OSError, ValueError) as error:
            _log.error("cannot read %s, so earlier disables are lost: %s", self._file, error)

    @property
    def disable_count(self) -> int:
        return self._stored.disable_count

    @property
    def unseen(self) -> tuple[LocalDisable, ...]:
        return self._stored.disables

    @property
    def unseen_latch(self) -> LocalDisable | None:
        return next((it for it in reversed(self.unseen) if it.latches), None)

    @property
    def last_of_each_reason(self) -> tuple[LocalDisable, ...]:
        """Oldest first, whether seen or not."""
        return self._stored.last_of_each_reason

    def add(self, disables: Sequence[LocalDisable]) -> None:
        for disable in disables:
            code, unseen, latch = disable.cause.reason_code, self.unseen, self.unseen_latch
            # In a storm, the first causes are the ones that explain it. But a latch must get out.
            is_news = latch is None or latch.cause.trigger is not disable.cause.trigger
            has_room = len(unseen) < _MOST_KEPT or (disable.latches and is_news)
            others = (it for it in self.last_of_each_reason if it.cause.reason_code != code)
            stored = _Stored(
                disable_count=disable.number,
                disables=(*unseen, disable) if has_room else unseen,
                last_of_each_reason=(*others, disable),
            )
            self._store(stored)

    def acknowledge(self, disable_count: int) -> None:
        unseen = tuple(it for it in self.unseen if it.number > disable_count)
        if unseen != self.unseen:
            self._store(self._stored.replace(disables=unseen))

    def _store(self, stored: _Stored) -> None:
        self._stored = stored
        if not self._file:
            return
        try:
            partial = self._file.with_suffix(".partial")
            partial.write_text(stored.model_dump_json())
            partial.replace(self._file)
        except OSError as error:
            _log.error("cannot write %s, so a restart would lose it: %s", self._file, error)
