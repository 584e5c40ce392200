"""The TLS key that the ranks of a Dask job share. It is made here, as a node may have no library for it."""

from __future__ import annotations

from datetime import datetime

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.x509.oid import NameOID

# The key ends with its attempt. Fixed dates give every rank the same certificate, whenever it starts.
_VALID_FROM = datetime(2020, 1, 1)
_VALID_UNTIL = datetime(2120, 1, 1)


def key_and_certificate(seed: bytes) -> str:
    """As PEM. The same 32 bytes give the same text."""
    key = Ed25519PrivateKey.from_private_bytes(seed)
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "tidemill-job")])
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, _VALID_FROM, _VALID_UNTIL)
    certificate = certificate.add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return (private + certificate.sign(key, None).public_bytes(pem)).decode()
