"""The proposer's seconds at K=0, from a worker to the scheduler, through eight shared bytes.

They may be different processes, and a step's output has no room for it.
"""

import mmap
import os
from pathlib import Path

_FILE, _BYTES = "overhead", 8


class Overhead:
    """One worker adds, and the scheduler takes."""

    def __init__(self, folder: Path) -> None:
        with os.fdopen(os.open(folder / _FILE, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            file.truncate(_BYTES)
            self._total = memoryview(mmap.mmap(file.fileno(), _BYTES)).cast("d")
        self._taken = self._total[0]

    def add(self, seconds: float) -> None:
        self._total[0] += seconds

    def take(self) -> float:
        """All since the last time."""
        before, self._taken = self._taken, self._total[0]
        return self._taken - before
