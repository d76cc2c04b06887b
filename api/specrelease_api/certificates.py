"""Identities that follow from a secret, so that none has to be stored, renewed or backed up."""

import hmac
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from specrelease_api.tls import Identity

# No clock can be wrong enough to fall outside these. The end is RFC 5280's "no expiry".
_ALWAYS = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)


def derive_identity(secret: bytes, role: str) -> Identity:
    """The same bytes each time: pod templates hold them, so any change would restart the pods.

    One role's key tells nothing of the secret, or of another role's.
    """
    key = Ed25519PrivateKey.from_private_bytes(hmac.digest(secret, role.encode(), "sha256"))
    public = key.public_key()
    label = f"specrelease {role} {public.public_bytes_raw().hex()[:16]}"
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, label)])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(public)
        .serial_number(1)
        .not_valid_before(_ALWAYS[0])
        .not_valid_after(_ALWAYS[1])
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, None)
    )
    return Identity(
        certificate.public_bytes(Encoding.PEM).decode(),
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode(),
    )
