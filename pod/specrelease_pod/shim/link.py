"""The shim's end of the socket. A thread of its own dials and reads; a step only ever writes."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

from specrelease_pod.shim.messages import Hello, Message, Terms, decode, encode

_REDIAL_SECONDS = 0.2
_MOST_UNSENT_BYTES = 8 << 20


class AgentLink:
    def __init__(self, path: Path, hello: Hello, on_terms: Callable[[Terms], None]) -> None:
        """When the agent goes, `on_terms` gets terms that allow nothing."""
        self._path = path
        self._hello = hello
        self._on_terms = on_terms
        self._socket: socket.socket | None = None
        self._unsent = bytearray()
        self._lock = threading.Lock()

    def start(self) -> None:
        threading.Thread(target=self._keep_dialling, name="specrelease", daemon=True).start()

    def send(self, *messages: Message) -> None:
        """It never waits. An agent that has fallen too far behind is hung up on."""
        with self._lock:
            if (connection := self._socket) is None:
                return
            self._unsent += b"".join(map(encode, messages))
            with contextlib.suppress(OSError):  # It is full, or the reader is about to see its end.
                flags = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
                del self._unsent[: connection.send(self._unsent, flags)]
            if len(self._unsent) > _MOST_UNSENT_BYTES:
                self._socket = None
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def _keep_dialling(self) -> None:
        while True:
            with contextlib.suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as dialled:
                dialled.connect(str(self._path))
                self._listen(dialled)
            time.sleep(_REDIAL_SECONDS)

    def _listen(self, connection: socket.socket) -> None:
        with self._lock:
            self._socket, self._unsent = connection, bytearray(encode(self._hello))
        try:
            self.send()
            with connection.makefile("rb") as lines:
                for line in lines:
                    if isinstance(terms := decode(line), Terms):
                        self._on_terms(terms)
        finally:
            with self._lock:
                self._socket = None
            self._on_terms(Terms())
