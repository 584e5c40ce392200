"""The SSH key with which a home reaches its machines."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tidemill.common.filesystem import create_atomically
from tidemill.model.machines import Fault
from tidemill.providers.base import ProviderError
from tidemill.providers.ec2.aws.session import Aws
from tidemill.providers.ec2.tags import tag_specifications


def ensure_key(path: Path) -> Path:
    """Makes the private key if there is none. Of several that race, all end up with the same."""
    if path.exists():
        return path
    text = Ed25519PrivateKey.generate().private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
    )
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        create_atomically(path, text)
    except OSError as error:
        raise ProviderError(Fault.INVALID, f"could not write the SSH key {path}: {error}.") from error
    return path


def public_key(path: Path) -> str:
    try:
        key = serialization.load_ssh_private_key(ensure_key(path).read_bytes(), password=None).public_key()
    except (OSError, ValueError, TypeError) as error:
        cure = "Restore it, or remove it to have a new one made; running machines need the old one."
        raise ProviderError(Fault.INVALID, f"could not read the SSH key {path}: {error}. {cure}") from error
    return key.public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH).decode()


def pair_name(prefix: str, key: str) -> str:
    """It holds a digest, so that a pair of that name is always this key."""
    return f"{prefix}-{hashlib.sha256(key.encode()).hexdigest()[:8]}"


def import_key_pair(aws: Aws, prefix: str, key: str, labels: Mapping[str, str]) -> str:
    """Returns the pair's name."""
    name = pair_name(prefix, key)
    aws.call_or_none(
        "ImportKeyPair",
        if_code="InvalidKeyPair.Duplicate",
        KeyName=name,
        PublicKeyMaterial=key.encode(),
        TagSpecifications=tag_specifications(labels, "key-pair"),
    )
    return name
