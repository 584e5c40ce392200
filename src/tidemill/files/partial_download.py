"""One object on its way into a file: the ranges that make it up, and the check of the whole."""

from __future__ import annotations

import contextlib
import os
import re
import threading
from dataclasses import dataclass
from http.client import HTTPResponse

from tidemill.files.blobs import CHUNK_BYTES
from tidemill.files.checksums import (
    ASK_FOR_CHECKSUM,
    Checksum,
    Hasher,
    checksum_of_part,
    hides_md5,
    new_hasher,
    read_etag,
)
from tidemill.files.file_systems import PLAIN_FILE_SYSTEMS, file_system_of
from tidemill.protocol.signing import ObjectRequest

RANGE_BYTES = 16 << 20
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")


@dataclass(frozen=True)
class Download:
    """The server's answers must agree with all that is known of the object."""

    url: str  # as in ObjectRequest
    path: str  # its folder must exist
    size: int
    etag: str = ""
    sha256: str = ""  # in hex
    last_modified: str = ""  # as in the header, for a web server that gives no ETag
    has_ranges: bool = True
    mode: int = 0o600


class DownloadError(OSError):
    """Its text names the object and the cause, and never a signed address."""


class ChangedError(DownloadError):
    """The object is gone, or is not the one that was asked for."""


class NoPartsError(Exception):
    """The store does not serve an object's parts by their numbers."""


def extent_of(response: HTTPResponse) -> tuple[int, int | None, int | None]:
    """Where the answer's bytes start and end, and the size of the whole. The last two may be unknown."""
    if response.status == 206 and (
        found := _CONTENT_RANGE.fullmatch(response.getheader("Content-Range", ""))
    ):
        return int(found[1]), int(found[2]) + 1, int(found[3])
    size = response.length if response.status == 200 else None
    return 0, size, size


def bare_etag(etag: str) -> str:
    """A server that compresses some answers marks their ETags as weak."""
    return etag.removeprefix("W/").strip('"')


class Range:
    """A run of bytes that one request fetches, or several if the connection breaks."""

    def __init__(self, file: PartialDownload, start: int, end: int, part_number: int = 0) -> None:
        self.file = file
        self.start = self.position = start
        self.end = end
        self.part_number = part_number  # only the first answer tells where a part lies
        self.hasher: Hasher | None = None
        self.checksum: Checksum | None = None  # of this part alone
        self.has_begun = False
        self.wants_earlier_version = False

    @property
    def asks_for_part(self) -> bool:
        return bool(self.part_number) and not self.has_begun

    def request(self) -> ObjectRequest:
        item = self.file.item
        etag = item.etag if self.wants_earlier_version else ""
        if self.asks_for_part:
            return ObjectRequest(
                "GET", item.url, {"partNumber": str(self.part_number)}, ASK_FOR_CHECKSUM, etag
            )
        return ObjectRequest("GET", item.url, earlier_etag=etag)

    @property
    def may_have_earlier_version(self) -> bool:
        item = self.file.item
        return not self.wants_earlier_version and bool(item.etag) and item.url.startswith("s3:")

    def headers(self) -> dict[str, str]:
        if self.asks_for_part:
            return ASK_FOR_CHECKSUM
        is_all = self.position == 0 and self.end == self.file.item.size
        return {} if is_all else {"Range": f"bytes={self.position}-{self.end - 1}"}

    def accept(self, response: HTTPResponse) -> int:
        """Checks an answer's headers. Returns how many bytes come before those that are wanted."""
        file = self.file
        start, end, size = extent_of(response)
        file.check_version(response, size)
        if self.asks_for_part:
            if end is None or (response.status != 206 and len(file.ranges) > 1):
                raise NoPartsError
            self.start = self.position = start
            self.end, self.checksum = end, checksum_of_part(response)
        elif start > self.position or (response.status == 206 and end is None):
            raise DownloadError(f"{file.item.url}: the server sent other bytes than were asked for")
        if not self.has_begun:
            self.has_begun, self.hasher = True, file.begin(self, response)
        return self.position - start

    def write(self, data: memoryview) -> None:
        if self.hasher:
            self.hasher.update(data)
        while data:
            with self.file.writing:
                written = os.pwrite(self.file.descriptor, data, self.position)
            self.position += written
            data = data[written:]


class PartialDownload:
    """Several threads fill it. It gets its name only once it is whole and checked."""

    def __init__(self, item: Download, *, by_parts: bool) -> None:
        self.item = item
        md5, parts = read_etag(item.etag) if item.url.startswith("s3:") and not item.sha256 else (b"", 0)
        self._is_of_parts = bool(parts and by_parts and item.size)
        self.checksum = Checksum("md5", md5) if md5 and (self._is_of_parts or not parts) else None
        if item.sha256:
            self.checksum = Checksum("sha256", bytes.fromhex(item.sha256))
        if self._is_of_parts:
            self.ranges = [Range(self, 0, 0, number) for number in range(1, parts + 1)]
        else:
            step = RANGE_BYTES if item.has_ranges else item.size or 1
            self.ranges = [
                Range(self, at, min(at + step, item.size)) for at in range(0, item.size or 1, step)
            ]
        self.descriptor = -1
        self.digest = b""  # what the bytes added up to, if they were checked
        self.lacks_parts = False
        folder = os.path.dirname(item.path)
        # Finding room for a range at once is far quicker than at each write. Others would write zeros.
        self._allocates = len(self.ranges) > 1 and file_system_of(folder) in PLAIN_FILE_SYSTEMS
        self._partial = f"{folder}/.tidemill-{os.urandom(8).hex()}"
        self._lock = threading.Lock()
        self.writing = threading.Lock()  # or else threads spin on the kernel's own lock of the file
        self._left = len(self.ranges)
        self._hashing = threading.Lock()
        self._hasher: Hasher | None = None
        self._hashed_ranges = 0

    def check_version(self, response: HTTPResponse, size: int | None) -> None:
        item = self.item
        etag = response.getheader("ETag", "") if item.etag else ""
        modified = response.getheader("Last-Modified", "") if item.last_modified else ""
        if size not in (None, item.size) or (bare_etag(etag), modified) != (
            bare_etag(item.etag),
            item.last_modified,
        ):
            raise ChangedError(f"{item.url} has changed")

    def begin(self, piece: Range, response: HTTPResponse) -> Hasher | None:
        """Returns what is to take the range's bytes as they arrive."""
        with self._lock:
            if self.descriptor < 0:
                self.descriptor = os.open(self._partial, os.O_RDWR | os.O_CREAT | os.O_EXCL, self.item.mode)
            if self.checksum and not self.item.sha256 and hides_md5(response):
                self.checksum = None
        if self._allocates and piece.end > piece.start:
            with self.writing:
                os.posix_fallocate(self.descriptor, piece.start, piece.end - piece.start)
        checksum = piece.checksum or (self.checksum if self._is_of_parts or len(self.ranges) == 1 else None)
        return new_hasher(checksum.algorithm) if checksum else None

    def end(self) -> bool:
        """Called once for each range. Returns whether that was the last."""
        if self.checksum and len(self.ranges) > 1 and not self._is_of_parts:
            self._hash_in_order(self.checksum.algorithm)
        with self._lock:
            self._left -= 1
            return not self._left

    def _hash_in_order(self, algorithm: str) -> None:
        """Follows the download, while its bytes are still in memory."""
        with self._hashing:
            self._hasher = self._hasher or new_hasher(algorithm)
            for piece in self.ranges[self._hashed_ranges :]:
                if piece.position < piece.end:
                    return
                self._read_into(self._hasher, piece)
                self._hashed_ranges += 1

    def _read_into(self, hasher: Hasher, piece: Range) -> Hasher:
        for at in range(piece.start, piece.end, CHUNK_BYTES):
            hasher.update(os.pread(self.descriptor, min(CHUNK_BYTES, piece.end - at), at))
        return hasher

    def is_sound(self) -> bool:
        """Once every range has ended."""
        if self._is_of_parts:
            return self._are_parts_sound()
        hasher = self._hasher or self.ranges[0].hasher
        self.digest = hasher.digest() if hasher else b""
        return not self.checksum or self.digest == self.checksum.value

    def _are_parts_sound(self) -> bool:
        parts = self.ranges
        if [0, *(part.end for part in parts)] != [*(part.start for part in parts), self.item.size]:
            self.lacks_parts = True
        if self.lacks_parts:
            return False
        if any(
            part.checksum and part.hasher and part.hasher.digest() != part.checksum.value for part in parts
        ):
            return False
        if not self.checksum or all(part.checksum for part in parts):
            return True
        whole = new_hasher("md5")
        for part in parts:
            md5 = None if part.checksum else part.hasher
            whole.update((md5 or self._read_into(new_hasher("md5"), part)).digest())
        self.digest = whole.digest()
        return self.digest == self.checksum.value

    def commit(self) -> None:
        os.rename(self._partial, self.item.path)
        self._close()
        self.ranges.clear()  # they refer to it, and would wait for the garbage collector

    def discard(self) -> None:
        if self.descriptor >= 0:
            self._close()
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._partial)

    def _close(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        os.close(descriptor)
