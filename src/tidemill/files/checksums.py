"""What a server's answer says that its bytes must add up to."""

from __future__ import annotations

import base64
import hashlib
import re
import zlib
from http.client import HTTPResponse
from typing import NamedTuple, Protocol

# Makes S3 send the checksum that was stored with an object, or with a part.
ASK_FOR_CHECKSUM = {"x-amz-checksum-mode": "ENABLED"}
# An S3 object's MD5; or the MD5 of its parts' MD5s, and their number.
_MD5_ETAG = re.compile(r'"?([0-9a-f]{32})(?:-([1-9][0-9]{0,4}))?"?')


class Hasher(Protocol):
    def update(self, data: bytes | memoryview, /) -> None: ...

    def digest(self) -> bytes: ...


class _Crc32:
    def __init__(self) -> None:
        self._value = 0

    def update(self, data: bytes | memoryview) -> None:
        self._value = zlib.crc32(data, self._value)

    def digest(self) -> bytes:
        return self._value.to_bytes(4, "big")


def new_hasher(algorithm: str) -> Hasher:
    return _Crc32() if algorithm == "crc32" else hashlib.new(algorithm, usedforsecurity=False)


class Checksum(NamedTuple):
    algorithm: str
    value: bytes


def read_etag(etag: str) -> tuple[bytes, int]:
    """The MD5 that an S3 ETag seems to hold, if any, and its parts, which are 0 for a plain upload."""
    found = _MD5_ETAG.fullmatch(etag)
    return (bytes.fromhex(found[1]), int(found[2] or 0)) if found else (b"", 0)


def hides_md5(response: HTTPResponse) -> bool:
    """The ETag of an object that is encrypted with a KMS key only looks like an MD5."""
    return response.getheader("x-amz-server-side-encryption", "AES256") != "AES256"


def checksum_of_part(response: HTTPResponse) -> Checksum | None:
    """Of those that the standard library can compute. Each is several times quicker than MD5."""
    if response.getheader("x-amz-checksum-type") == "FULL_OBJECT":
        return None
    for algorithm in ("crc32", "sha256", "sha1"):
        value = response.getheader(f"x-amz-checksum-{algorithm}")
        if value and "-" not in value:  # with one, it is of all the parts
            return Checksum(algorithm, base64.b64decode(value))
    return None
