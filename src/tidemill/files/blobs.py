"""A folder of files that are named by the SHA-256 of their content."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

from tidemill.common.filesystem import sync_path, write_all
from tidemill.files.file_systems import sync_paths

CHUNK_BYTES = 256 << 10
_DIGEST = re.compile(r"[0-9a-f]{64}")
_PARTIAL_PREFIX = "partial-"
# An unfinished blob that nothing has written to for this long was left by a crash.
ABANDONED_AFTER_S = 3600.0
# One that can be resumed waits through a night's sleep.
RESUMABLE_FOR_S = 86400.0


class BlobError(ValueError):
    """A name is not a digest, or content does not match its digest."""


def is_digest(text: object) -> bool:
    return isinstance(text, str) and _DIGEST.fullmatch(text) is not None


def _checked(digest: str) -> str:
    if not is_digest(digest):
        raise BlobError(f"{digest!r:.80} is not a SHA-256 digest in lower-case hex")
    return digest


def _awaited_digest(name: str) -> str:
    """Empty unless this is the name of a blob's first part."""
    digest = name.removeprefix(_PARTIAL_PREFIX)
    return digest if digest != name and is_digest(digest) else ""


def read_chunks(path: str | os.PathLike[str], offset: int = 0) -> Iterator[bytes]:
    with open(path, "rb", buffering=0) as file:
        if offset:
            file.seek(offset)
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


def digest_of(chunks: Iterable[bytes]) -> str:
    hasher = hashlib.sha256()
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.hexdigest()


def digest_of_open_file(descriptor: int, check_wanted: Callable[[], None] = lambda: None) -> str:
    hasher = hashlib.sha256()
    while chunk := os.read(descriptor, CHUNK_BYTES):
        check_wanted()
        hasher.update(chunk)
    return hasher.hexdigest()


def file_digest(path: str | os.PathLike[str]) -> str:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return digest_of_open_file(descriptor)
    finally:
        os.close(descriptor)


def check_digest(expected: str, found: str) -> None:
    if expected != found:
        raise BlobError(f"the content sent as {expected} has the digest {found}")


class BlobWriter:
    """Takes one blob piece by piece. As a context manager it commits at the end, or aborts on an error."""

    def __init__(self, store: BlobStore, expected_digest: str | None) -> None:
        if expected_digest is not None:
            _checked(expected_digest)
        self._store = store
        self._expected_digest = expected_digest
        self._hasher = hashlib.sha256()
        self._partial = store._prefix + _PARTIAL_PREFIX + os.urandom(8).hex()
        self._descriptor = os.open(self._partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        self.size = 0
        self.digest = ""  # set by `finish`

    def write(self, data: bytes) -> None:
        write_all(self._descriptor, data)
        self._hasher.update(data)
        self.size += len(data)

    def finish(self) -> None:
        """Checks the content, and closes the file. `commit_all` then gives it its name."""
        try:
            self.digest = self._hasher.hexdigest()
            check_digest(self._expected_digest or self.digest, self.digest)
            self._close()
        except BaseException:
            self.abort()
            raise

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def commit(self) -> str:
        """Checks and syncs the content, and only then gives it its name."""
        self.finish()
        if self._store.syncs and not self._store.missing([self.digest]):
            self.abort()
        else:
            self.commit_all([self])
        return self.digest

    @staticmethod
    def commit_all(finished: Sequence[BlobWriter]) -> None:
        """Many small blobs are far quicker to sync together than one by one."""
        try:
            sync_paths([writer._partial for writer in finished if writer._store.syncs])
            for writer in finished:
                os.replace(writer._partial, writer._store.location(writer.digest))
        except BaseException:
            for writer in finished:
                writer.abort()
            raise

    def abort(self) -> None:
        with contextlib.suppress(OSError):
            self._close()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._partial)

    def __enter__(self) -> BlobWriter:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self.commit()
        else:
            self.abort()


class BlobStore:
    """Safe to share between threads and processes. A blob that is present is whole.

    Without `syncs` that holds only until a power cut, after which its owner must check what it finds.
    """

    def __init__(self, directory: str | os.PathLike[str], *, syncs: bool = True) -> None:
        self.directory = Path(directory)
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.syncs = syncs
        self._prefix = f"{self.directory}/"

    def location(self, digest: str) -> str:
        """As `path`, and quicker for thousands."""
        return self._prefix + _checked(digest)

    def path(self, digest: str) -> Path:
        return Path(self.location(digest))

    def partial_path(self, digest: str) -> str:
        """Where the first part of a large blob waits for the rest."""
        return self._prefix + _PARTIAL_PREFIX + _checked(digest)

    def partial_sizes(self, digests: Iterable[str] | None = None) -> dict[str, int]:
        """How much has arrived of those that have begun to: of these, or of all."""
        if digests is None:
            digests = filter(None, map(_awaited_digest, os.listdir(self.directory)))
        sizes = {}
        for digest in digests:
            with contextlib.suppress(FileNotFoundError):
                sizes[digest] = os.path.getsize(self.partial_path(digest))
        return sizes

    def has(self, digest: str) -> bool:
        return os.path.exists(self.location(digest))

    def missing(self, digests: Iterable[str]) -> list[str]:
        """Those that are absent, each once. The others count as new, so that `prune` spares them."""
        absent = []
        folder = os.open(self.directory, os.O_RDONLY)
        try:
            for digest in dict.fromkeys(digests):
                try:
                    os.utime(_checked(digest), dir_fd=folder)
                except FileNotFoundError:
                    absent.append(digest)
        finally:
            os.close(folder)
        return absent

    def chunks(self, digest: str, offset: int = 0) -> Iterator[bytes]:
        return read_chunks(self.location(digest), offset)

    def writer(self, expected_digest: str | None = None) -> BlobWriter:
        return BlobWriter(self, expected_digest)

    def add_bytes(self, data: bytes) -> str:
        with self.writer() as writer:
            writer.write(data)
        return writer.digest

    def add_file(self, path: str | os.PathLike[str]) -> str:
        with self.writer() as writer:
            for chunk in read_chunks(path):
                writer.write(chunk)
        return writer.digest

    def sync(self) -> None:
        """Makes every blob added so far outlast a power cut."""
        sync_path(self.directory)

    def drop_unfinished(self) -> None:
        """Before its owner writes any: deletes what a crash left, and nobody can resume."""
        for name in os.listdir(self.directory):
            if name.startswith(_PARTIAL_PREFIX) and not _awaited_digest(name):
                with contextlib.suppress(OSError):
                    os.unlink(f"{self.directory}/{name}")

    def prune(self, keep: Collection[str], older_than_s: float) -> int:
        """Deletes the blobs outside `keep` that nobody added or asked for lately. Returns the bytes freed."""
        now = time.time()
        freed_bytes = 0
        with os.scandir(self.directory) as items:
            for item in items:
                is_partial = item.name.startswith(_PARTIAL_PREFIX)
                if item.name in keep or not (is_partial or is_digest(item.name)):
                    continue
                with contextlib.suppress(FileNotFoundError):
                    status = item.stat()
                    partial_for_s = RESUMABLE_FOR_S if _awaited_digest(item.name) else ABANDONED_AFTER_S
                    if now - status.st_mtime >= (partial_for_s if is_partial else older_than_s):
                        os.unlink(item.path)
                        freed_bytes += status.st_size
        return freed_bytes
