"""Bearer tokens for the pods' control ports.

Each release's token is derived from one key in the operator's own namespace, so the operator
needs no right to any other Secret.
"""

import base64
import hmac
import secrets
from dataclasses import dataclass, field

from specrelease_api.names import CONTROL_SUBJECT
from specrelease_api.wire import Json
from specrelease_operator.cluster import Kind, Namespace, annotation

_LEAST_KEY_BYTES = 16


@dataclass(frozen=True)
class ControlKey:
    secret: bytes = field(repr=False)

    def token_for(self, release_uid: str) -> str:
        return hmac.new(self.secret, release_uid.encode(), "sha256").hexdigest()

    def grant(self, release: Json, owned: list[Json]) -> "Credentials":
        """A release that takes back another's objects takes its token, so that no pod restarts.

        The signature names the release, so nobody can claim the token of one elsewhere.
        """
        metadata = release["metadata"]

        def signed(uid: str) -> str:
            claim = f"subject {metadata['namespace']}/{metadata['name']}/{uid}"
            return f"{uid}.{hmac.new(self.secret, claim.encode(), 'sha512').hexdigest()[:32]}"

        first = sorted(owned, key=lambda it: not it.get("spec", {}).get("replicas"))
        claims = (annotation(item, CONTROL_SUBJECT) for item in first)
        valid = (it for it in claims if it and it == signed(it.rpartition(".")[0]))
        subject = next(valid, None) or signed(metadata["uid"])
        return Credentials(self.token_for(subject.rpartition(".")[0]), subject)


@dataclass(frozen=True)
class Credentials:
    token: str = field(repr=False)
    subject: str


def drafter_key(token: str) -> str:
    """For the link between a release's pods and its drafters. It does not give the token away."""
    return hmac.new(token.encode(), b"drafter", "sha256").hexdigest()


class KeyUnusable(Exception):
    pass


async def load_control_key(namespace: Namespace, name: str, *, is_supplied: bool) -> ControlKey:
    while (stored := await namespace.get(Kind.Secret, name)) is None:
        if is_supplied:
            raise KeyUnusable(f"Secret {name}, which controlKey.secretName names, does not exist")
        fresh = {"key": secrets.token_hex(32)}
        await namespace.create(
            Kind.Secret.manifest({"name": name}, immutable=True, stringData=fresh)
        )
    secret = base64.b64decode(stored.get("data", {}).get("key", ""))
    if len(secret) < _LEAST_KEY_BYTES:
        raise KeyUnusable(f"Secret {name} needs at least {_LEAST_KEY_BYTES} bytes under `key`")
    return ControlKey(secret)
