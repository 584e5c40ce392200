"""Blobs as objects in a bucket. The controller says what goes where, and whoever has the bytes moves them."""

from __future__ import annotations

from dataclasses import dataclass, field

from tidemill.common.attempt_key import AttemptKey
from tidemill.protocol.signing import ObjectRequest

CRC32_HEADER = "x-amz-checksum-crc32"
# With it, the store refuses to replace an object.
IF_ABSENT = {"If-None-Match": "*"}
MAX_OBJECTS_AT_ONCE = 1000


@dataclass(frozen=True)
class Location:
    """Where a blob is."""

    digest: str
    url: str
    size: int
    etag: str = ""  # of an object that others may replace
    version: str = ""

    def request(self) -> ObjectRequest:
        query = {"versionId": self.version} if self.version else {}
        return ObjectRequest("GET", self.url, query, {"If-Match": self.etag} if self.etag else {})


@dataclass(frozen=True)
class Upload:
    """What the store still lacks of one blob: all of it, or some parts of a multipart upload."""

    digest: str
    url: str
    size: int
    headers: dict[str, str] = field(default_factory=dict)
    upload_id: str = ""
    part_bytes: int = 0
    parts: list[int] = field(default_factory=list)  # numbered from 1
    algorithm: str = "md5"  # or crc32: the checksum that the store holds each request to

    def extent(self, part: int) -> range:
        """Part 0 is the whole."""
        if not part:
            return range(self.size)
        return range((part - 1) * self.part_bytes, min(part * self.part_bytes, self.size))

    @property
    def missing_bytes(self) -> int:
        return sum(len(self.extent(part)) for part in self.parts) if self.upload_id else self.size

    def request(self, part: int = 0, checksum: str = "") -> ObjectRequest:
        if not self.upload_id:
            return ObjectRequest("PUT", self.url, {}, self.headers)
        query = {"partNumber": str(part), "uploadId": self.upload_id}
        return ObjectRequest(
            "PUT", self.url, query, {CRC32_HEADER: checksum} if self.algorithm == "crc32" else {}
        )

    def allows(self, request: ObjectRequest) -> bool:
        part = request.query.get("partNumber", "0")
        checksum = request.headers.get(CRC32_HEADER, "")
        return part.isdecimal() and len(part) <= 5 and request == self.request(int(part), checksum)


@dataclass(frozen=True)
class KeepBlobs:
    """The agent spares them while the connection lasts. Answered by Missing."""

    digests: list[str]


@dataclass(frozen=True)
class SendObjects:
    """Answered by Sign and Moved, as often as need be, and then by ObjectsMoved."""

    key: AttemptKey
    uploads: list[Upload]
    authorities: str = ""  # certificates to trust as well, in PEM


@dataclass(frozen=True)
class FetchObjects:
    """Likewise, after a NoRoomYet now and then while the disk is too full."""

    key: AttemptKey
    locations: list[Location]
    patience_s: float  # with a store that fails
    authorities: str = ""


@dataclass(frozen=True)
class Moved:
    """Of the request's bytes, so far."""

    moved_bytes: int
    skipped_bytes: int = 0  # were there already


@dataclass(frozen=True)
class ObjectsMoved:
    stored: list[Location] = field(default_factory=list)  # whole objects that the store has confirmed
    taken: list[str] = field(default_factory=list)  # the urls at which there was an object already
    problem: str = ""  # why it stopped short
    code: str = ""  # the store's name for that
    may_pass: bool = False
