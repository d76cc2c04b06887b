"""Bearer tokens for the pods' control ports.

Each release's token is derived from one key in the operator's own namespace, so the operator
needs no right to any other Secret.
"""

import base64
import hmac
import secrets
from dataclasses import dataclass, field

from specrelease_operator.cluster import Kind, Namespace


@dataclass(frozen=True)
class ControlKey:
    secret: bytes = field(repr=False)

    def token_for(self, release_uid: str) -> str:
        return hmac.new(self.secret, release_uid.encode(), "sha256").hexdigest()


def drafter_key(token: str) -> str:
    """For the link between a release's pods and its drafters. It does not give the token away."""
    return hmac.new(token.encode(), b"drafter", "sha256").hexdigest()


async def load_control_key(namespace: Namespace, name: str) -> ControlKey:
    while (stored := await namespace.get(Kind.Secret, name)) is None:
        fresh = {"key": secrets.token_hex(32)}
        await namespace.create(
            Kind.Secret.manifest({"name": name}, immutable=True, stringData=fresh)
        )
    return ControlKey(base64.b64decode(stored["data"]["key"]))
