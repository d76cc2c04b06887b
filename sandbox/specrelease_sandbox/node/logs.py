"""What one run of a container has printed."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from specrelease_sandbox.node.api import precise_timestamp

_LINES_KEPT = 20_000
_LONGEST_LINE = 1 << 14
_LARGEST_FILE = 10 << 20


class Line(NamedTuple):
    time: str
    text: bytes


class Log:
    """The latest lines in memory, for `kubectl logs`, and a file that outlives the pod."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._lines: deque[Line] = deque(maxlen=_LINES_KEPT)
        self._count = 0
        self._unfinished = b""
        self._closed = False
        self._grew = asyncio.Event()

    def write(self, output: bytes) -> None:
        append(self._file, output)
        *whole, self._unfinished = (self._unfinished + output).split(b"\n")
        self._add([line + b"\n" for line in whole])
        if len(self._unfinished) > _LONGEST_LINE:
            self._flush()

    def close(self) -> None:
        self._closed = True
        self._flush()

    def tail(self, lines: int) -> list[Line]:
        return list(islice(reversed(self._lines), lines))[::-1]

    async def read(self, *, tail: int | None, follow: bool) -> AsyncIterator[list[Line]]:
        sent = 0 if tail is None else self._count - tail
        while True:
            grew, closed = self._grew, self._closed
            lines, sent = self.tail(self._count - sent), self._count
            yield lines
            if closed or not follow:
                return
            await grew.wait()

    def _flush(self) -> None:
        rest, self._unfinished = self._unfinished, b""
        self._add([rest] if rest else [])

    def _add(self, lines: list[bytes]) -> None:
        now = precise_timestamp()
        self._lines.extend(Line(now, text) for text in lines)
        self._count += len(lines)
        self._grew.set()
        self._grew = asyncio.Event()


def append(file: Path, output: bytes) -> None:
    with file.open("ab") as stream:
        stream.write(output)
        full = stream.tell() > _LARGEST_FILE
    if full:
        file.replace(file.with_suffix(".old"))
