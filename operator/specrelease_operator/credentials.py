"""What the operator and a release's pods know each other by.

All of it is derived from one key in the operator's own namespace. So any replica, and any operator
that is given the key, has the same, and needs no right to read another Secret.
"""

import base64
import hmac
import secrets
import ssl
from dataclasses import dataclass, field
from functools import cached_property

from specrelease_api.bundle import abbreviate, digest_of
from specrelease_api.certificates import derive_identity
from specrelease_api.names import CONTROL_SUBJECT
from specrelease_api.pod import OPERATOR_VARIABLE, TOKEN_HASH_VARIABLE, token_hash
from specrelease_api.tls import Identity
from specrelease_api.wire import Json
from specrelease_operator.cluster import Kind, Namespace, annotation

_LEAST_KEY_BYTES = 16


@dataclass(frozen=True)
class ControlKey:
    secret: bytes = field(repr=False)

    def grant(self, release: Json, owned: list[Json]) -> "Credentials":
        """A release that takes back another's objects takes its credentials, so no pod restarts.

        The signature names the release, so nobody can claim those of one elsewhere.
        """
        metadata = release["metadata"]

        def signed(uid: str) -> str:
            claim = f"subject {metadata['namespace']}/{metadata['name']}/{uid}"
            return f"{uid}.{hmac.new(self.secret, claim.encode(), 'sha512').hexdigest()[:32]}"

        first = sorted(owned, key=lambda it: not it.get("spec", {}).get("replicas"))
        claims = (annotation(item, CONTROL_SUBJECT) for item in first)
        valid = (it for it in claims if it and it == signed(it.rpartition(".")[0]))
        return Credentials(self, next(valid, None) or signed(metadata["uid"]))


@dataclass(frozen=True)
class Credentials:
    """Of one release."""

    key: ControlKey
    subject: str
    """The UID that they are derived from, signed."""

    @cached_property
    def operator(self) -> Identity:
        """Its key never leaves this process."""
        return derive_identity(self._secret("control"), "operator")

    @cached_property
    def pod(self) -> Identity:
        return derive_identity(self._secret("control"), "pod")

    @cached_property
    def tls(self) -> ssl.SSLContext:
        return self.operator.dialling(self.pod.certificate)

    @cached_property
    def token(self) -> str:
        """For the first generation. It travels in clear, so nothing newer follows from it."""
        return hmac.new(self.key.secret, self._uid.encode(), "sha256").hexdigest()

    def drafter_key(self, release_id: str, *, is_first_generation: bool) -> str:
        if is_first_generation:
            return hmac.new(self.token.encode(), b"drafter", "sha256").hexdigest()
        return self._secret(f"drafter {release_id}").hex()

    def secret_name(self, release: str) -> str:
        """The operator cannot edit a Secret, so another key needs another name."""
        return f"{release}-identity-{abbreviate(digest_of(self.pod.certificate))}"

    def can_direct(self, pod_spec: Json) -> bool:
        if given := _values(pod_spec, OPERATOR_VARIABLE):
            return self.operator.certificate in given
        hashes = _values(pod_spec, TOKEN_HASH_VARIABLE)
        return not hashes or token_hash(self.token) in hashes

    @property
    def _uid(self) -> str:
        return self.subject.rpartition(".")[0]

    def _secret(self, link: str) -> bytes:
        return hmac.digest(self.key.secret, f"link {link} {self._uid}".encode(), "sha256")


def takes_a_token(pod_spec: Json) -> bool:
    """Whether it was made from a seal of the first generation, even one that has since been lost.

    It is read from the API server, so nothing that a peer answers can change it.
    """
    return bool(_values(pod_spec, TOKEN_HASH_VARIABLE)) and not _values(pod_spec, OPERATOR_VARIABLE)


def _values(pod_spec: Json, variable: str) -> set[str]:
    given = (it for container in pod_spec.get("containers", []) for it in container.get("env", []))
    return {it.get("value") for it in given if it["name"] == variable}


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
