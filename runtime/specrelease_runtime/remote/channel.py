"""Frames between a drafter and one of its targets, over mutual TLS. It does no I/O."""

import ssl
import struct
from functools import lru_cache

from specrelease_api.certificates import derive_identity
from specrelease_runtime.remote.envelope import VERSION, Envelope

_LENGTH = struct.Struct("!I")
_PROTOCOL = f"specrelease-drafter/{VERSION}"
_RECORD_BYTES = 1 << 14


class LinkError(ConnectionError):
    """The other side cannot be understood or trusted."""


class Channel:
    def __init__(self, key: str, *, is_drafter: bool) -> None:
        self.is_open = False
        """Whether the other side has proved its key. Nothing can be sent before."""
        self._incoming, self._outgoing, self._text = ssl.MemoryBIO(), ssl.MemoryBIO(), bytearray()
        context = _context(key, is_drafter, _PROTOCOL)
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=is_drafter)
        self.feed(b"")

    def feed(self, data: bytes) -> None:
        """Takes what came from the socket."""
        self._incoming.write(data)
        try:
            if not self.is_open:
                self._tls.do_handshake()
                if self._tls.selected_alpn_protocol() != _PROTOCOL:
                    raise LinkError(f"it does not speak version {VERSION} of the protocol")
                self.is_open = True
            while text := self._tls.read(_RECORD_BYTES):
                self._text += text
            raise LinkError("it closed the link")
        except ssl.SSLWantReadError:
            return
        except ssl.SSLCertVerificationError:
            raise LinkError("it has another key") from None
        except ssl.SSLError as error:
            raise LinkError(f"TLS failed, as with another key or version: {error.reason}") from None

    def outgoing(self) -> bytes:
        """Gives what must go to the socket."""
        return self._outgoing.read()

    def send(self, message: Envelope) -> None:
        self.write(message.model_dump_json(exclude_defaults=True).encode())

    def write(self, frame: bytes) -> None:
        self._tls.write(_LENGTH.pack(len(frame)) + frame)

    def next_frame(self, most: int) -> bytes | None:
        """The next frame, if it is whole."""
        if len(self._text) < _LENGTH.size:
            return None
        if (length := _LENGTH.unpack_from(self._text)[0]) > most:
            raise LinkError(f"a frame of {length} bytes is over the limit of {most}")
        if len(self._text) < (end := _LENGTH.size + length):
            return None
        frame = bytes(self._text[_LENGTH.size : end])
        del self._text[:end]
        return frame


@lru_cache(maxsize=2)
def _context(key: str, is_drafter: bool, protocol: str) -> ssl.SSLContext:
    drafter, target = (derive_identity(key.encode(), role) for role in ("drafter", "target"))
    if is_drafter:
        context = drafter.accepting(target.certificate)
    else:
        context = target.dialling(drafter.certificate)
    context.set_alpn_protocols([protocol])
    return context
