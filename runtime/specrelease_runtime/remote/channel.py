"""Frames between two holders of one key, encrypted and authenticated. It does no I/O.

Each side greets with a fresh salt, and each direction's key comes of both. A frame's nonce is its
number, so one that is altered, replayed or out of order does not open.
"""

import itertools
import secrets
import struct

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from specrelease_runtime.remote.envelope import VERSION, Message

GREETING = struct.Struct("!4sH32s")
LENGTH = struct.Struct("!I")
_MAGIC = b"SRDR"


class LinkError(ConnectionError):
    """The other side cannot be understood or trusted."""


def greeting() -> bytes:
    return GREETING.pack(_MAGIC, VERSION, secrets.token_bytes(32))


def length_of(header: bytes | bytearray, most: int) -> int:
    length: int = LENGTH.unpack_from(header)[0]
    if length > most:
        raise LinkError(f"a frame of {length} bytes is over the limit of {most}")
    return length


class Channel:
    def __init__(self, key: str, ours: bytes, theirs: bytes) -> None:
        magic, version, _ = GREETING.unpack(theirs)
        if magic != _MAGIC or ours == theirs:
            raise LinkError("it does not speak the drafter's protocol")
        if version != VERSION:
            raise LinkError(f"it speaks version {version} of the protocol, not {VERSION}")
        self._outward, self._inward = _cipher(key, ours + theirs), _cipher(key, theirs + ours)
        self._sent, self._received = itertools.count(), itertools.count()

    def frame(self, message: Message) -> bytes:
        return self.encrypt(message.model_dump_json(exclude_defaults=True).encode())

    def encrypt(self, text: bytes) -> bytes:
        body = self._outward.encrypt(next(self._sent).to_bytes(12), text, None)
        return LENGTH.pack(len(body)) + body

    def open(self, body: bytes) -> bytes:
        try:
            return self._inward.decrypt(next(self._received).to_bytes(12), body, None)
        except InvalidTag:
            raise LinkError("a frame was made with another key, or altered") from None


def _cipher(key: str, salt: bytes) -> AESGCM:
    return AESGCM(HKDF(SHA256(), 32, salt, b"specrelease drafter").derive(key.encode()))
