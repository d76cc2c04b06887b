"""The agent's end of the socket to its engine's shim."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable
from pathlib import Path

from specrelease_pod.permit import Permit
from specrelease_pod.shim import messages
from specrelease_pod.shim.messages import Hello, Message, Settled, Terms, WorkerNote

_LONGEST_LINE = 1 << 20
_log = logging.getLogger(__name__)


class ShimPort:
    def __init__(
        self, folder: Path, on_message: Callable[[Message], None], on_loss: Callable[[], None]
    ) -> None:
        self.hello: Hello | None = None
        """Set while a shim is connected."""
        self.mark = f"specrelease-{secrets.token_hex(16)}"
        self._folder = folder
        self._on_message = on_message
        self._on_loss = on_loss
        self._writer: asyncio.StreamWriter | None = None
        self._terms = Terms(mark=self.mark)
        self._changed_at = self._settled = 0

    @property
    def is_settled(self) -> bool:
        """Whether the engine runs as it was last told. A shim with no agent allows nothing."""
        return self._writer is None or self._settled >= self._changed_at

    def notes(self) -> list[WorkerNote]:
        """Empty until every worker has skipped the proposer."""
        return messages.read_notes(self._folder)

    async def serve(self) -> None:
        path = self._folder / messages.SOCKET
        server = await asyncio.start_unix_server(self._hear, path, limit=_LONGEST_LINE)
        try:
            await asyncio.Future()
        finally:
            server.close()
            if self._writer:
                self._writer.close()

    def offer(self, permit: Permit, *, for_own: bool, quiet: bool, unload: bool) -> None:
        last = self._terms
        if (terms := Terms(last.number, permit, self.mark, for_own, quiet, unload)) == last:
            return
        self._terms = terms._replace(number=last.number + 1)
        if (permit.mode, for_own, quiet) != (last.permit.mode, last.for_own, last.quiet):
            self._changed_at = self._terms.number
        if self._writer:
            self._writer.write(messages.encode(self._terms))

    async def _hear(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            if self._writer:  # An engine has one scheduler. It dials again once this one has gone.
                return
            self._writer, self._settled = writer, 0
            writer.write(messages.encode(self._terms))
            try:
                while (line := await reader.readline()).endswith(b"\n"):
                    self._take_in(messages.decode(line))
            except (OSError, ValueError) as error:
                _log.error("the link to the shim broke with %s", type(error).__name__)
            finally:
                self._writer = self.hello = None
            self._on_loss()

    def _take_in(self, message: Message) -> None:
        if isinstance(message, Hello):
            self.hello = message
        elif isinstance(message, Settled):
            self._settled = message.number
        self._on_message(message)
