"""A target's socket to one drafter. Once dialled, it never blocks past the time given."""

import select
import socket
import time
from contextlib import suppress

from specrelease_api.drafter import Address
from specrelease_runtime.remote.channel import Channel, LinkError
from specrelease_runtime.remote.envelope import Answer, Ask

_DIAL_SECONDS = 2.0
_MOST_ANSWER_BYTES = 1 << 20


class Connection:
    def __init__(self, address: Address, key: str, release_id: str) -> None:
        """Raises OSError or ValueError unless a drafter of this release, with this key, answers."""
        self.address = address
        self._channel = Channel(key, is_drafter=False)
        self._outbox = bytearray()
        self._socket = socket.create_connection((address.host, address.port), _DIAL_SECONDS)
        try:
            self._greet(release_id)
        except BaseException:
            with suppress(OSError):  # TLS tells the drafter why.
                self._socket.send(self._channel.outgoing())
            self.close()
            raise

    def send(self, ask: Ask) -> None:
        self._channel.send(ask)
        self._move(0.0)

    def receive(self, until: float) -> bytes | None:
        """The next frame, if it is whole by then."""
        while (frame := self._channel.next_frame(_MOST_ANSWER_BYTES)) is None:
            left = until - time.monotonic()
            self._move(max(left, 0.0))
            if left <= 0:
                return self._channel.next_frame(_MOST_ANSWER_BYTES)
        return frame

    def is_readable_by(self, until: float) -> bool:
        """It reads nothing, so another thread may ask."""
        poll = select.poll()
        with suppress(ValueError):  # It has been closed.
            poll.register(self._socket, select.POLLIN)
            return bool(poll.poll(max(int(1000 * (until - time.monotonic())), 0)))
        return False

    def close(self) -> None:
        self._socket.close()

    def _greet(self, release_id: str) -> None:
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.setblocking(False)
        until = time.monotonic() + _DIAL_SECONDS
        while not self._channel.is_open:
            if (left := until - time.monotonic()) <= 0:
                raise TimeoutError("it does not answer")
            self._move(left)
        patience = 1000 * _DIAL_SECONDS
        self.send(
            Ask(manifest_hash=release_id, disable_count=0, target_iteration=0, deadline_ms=patience)
        )
        if (frame := self.receive(until)) is None:
            raise TimeoutError("it does not answer")
        if refusal := Answer.model_validate_json(frame).refusal:
            raise LinkError(f"it answers {refusal}")

    def _move(self, seconds: float) -> None:
        self._outbox += self._channel.outgoing()
        poll = select.poll()
        poll.register(self._socket, select.POLLIN | (select.POLLOUT if self._outbox else 0))
        # A wait is rounded up to a millisecond, so it is first rounded down.
        for _, events in poll.poll(int(1000 * seconds)):
            if events & select.POLLOUT:
                del self._outbox[: self._socket.send(self._outbox)]
            if events & ~select.POLLOUT:
                if not (data := self._socket.recv(_MOST_ANSWER_BYTES)):
                    raise LinkError("it closed the link")
                self._channel.feed(data)
