"""Mutual TLS for the private links. There is no authority: each end trusts one certificate."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Identity:
    """Both parts are PEM."""

    certificate: str
    key: str = field(repr=False)

    def accepting(self, peer: str) -> ssl.SSLContext:
        """For a server whose only client is the holder of that certificate."""
        context = self._context(ssl.PROTOCOL_TLS_SERVER, peer)
        context.num_tickets = 0  # Nothing is resumed, so every connection proves its key.
        return context

    def dialling(self, peer: str) -> ssl.SSLContext:
        """For a client whose only server is the holder of that certificate."""
        return self._context(ssl.PROTOCOL_TLS_CLIENT, peer)

    def _context(self, side: int, peer: str) -> ssl.SSLContext:
        context = ssl.SSLContext(side)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False  # The certificate is pinned, and addresses come and go.
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(cadata=peer)
        with _as_file(self.certificate) as certificate, _as_file(self.key) as key:
            context.load_cert_chain(certificate, key)
        return context


@contextmanager
def _as_file(text: str) -> Iterator[str]:
    """`ssl` takes a key only by its path. A pipe keeps it off the disk, which may be read-only."""
    reading, writing = os.pipe()
    with os.fdopen(reading):
        with os.fdopen(writing, "w") as pipe:
            pipe.write(text)
        yield f"/dev/fd/{reading}"
