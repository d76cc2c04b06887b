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
    failure_epoch: NonNegativeInt = 0
    disables: tuple[LocalDisable, ...] = ()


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
    def failure_epoch(self) -> int:
        return self._stored.failure_epoch

    @property
    def unseen(self) -> tuple[LocalDisable, ...]:
        return self._stored.disables

    def add(self, disables: Sequence[LocalDisable]) -> None:
        if disables:
            # In a storm, the first causes are the ones that explain it.
            kept = (*self.unseen, *disables)[:_MOST_KEPT]
            self._store(_Stored(failure_epoch=disables[-1].failure_epoch, disables=kept))

    def acknowledge(self, failure_epoch: int) -> None:
        unseen = tuple(it for it in self.unseen if it.failure_epoch > failure_epoch)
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
