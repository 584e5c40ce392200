"""A folder of files that are named by the SHA-256 of their content."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import tempfile
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from tidemill.common.filesystem import sync_path

CHUNK_BYTES = 256 << 10
_DIGEST = re.compile(r"[0-9a-f]{64}")
_PARTIAL_PREFIX = "partial-"
# An unfinished blob that nothing has written to for this long was left by a crash.
ABANDONED_AFTER_S = 3600.0
MAX_SYNCS_AT_ONCE = 32
_FEW_SYNCS = 3


class BlobError(ValueError):
    """A name is not a digest, or content does not match its digest."""


def is_digest(text: object) -> bool:
    return isinstance(text, str) and _DIGEST.fullmatch(text) is not None


def read_chunks(path: str | os.PathLike[str]) -> Iterator[bytes]:
    with open(path, "rb", buffering=0) as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


def digest_of(chunks: Iterable[bytes]) -> str:
    hasher = hashlib.sha256()
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.hexdigest()


def file_digest(path: str | os.PathLike[str]) -> str:
    return digest_of(read_chunks(path))


def sync_paths(paths: Sequence[str | os.PathLike[str]]) -> None:
    """From several threads, since a file system serves the syncs that wait together with one flush."""
    if len(paths) <= _FEW_SYNCS:
        for path in paths:
            sync_path(path)
        return
    from concurrent.futures import ThreadPoolExecutor

    shares = [paths[start::MAX_SYNCS_AT_ONCE] for start in range(min(len(paths), MAX_SYNCS_AT_ONCE))]
    with ThreadPoolExecutor(len(shares)) as threads:
        list(threads.map(lambda share: list(map(sync_path, share)), shares))


class BlobWriter:
    """Takes one blob piece by piece. As a context manager it commits at the end, or aborts on an error."""

    def __init__(self, store: BlobStore, expected_digest: str | None) -> None:
        if expected_digest is not None:
            store.path(expected_digest)
        self._store = store
        self._expected_digest = expected_digest
        self._hasher = hashlib.sha256()
        descriptor, self._partial = tempfile.mkstemp(prefix=_PARTIAL_PREFIX, dir=store.directory)
        self._file = os.fdopen(descriptor, "wb")
        self.size = 0
        self.digest = ""  # set by `finish`

    def write(self, data: bytes) -> None:
        self._file.write(data)
        self._hasher.update(data)
        self.size += len(data)

    def finish(self) -> None:
        """Checks the content, and closes the file. `commit_all` then gives it its name."""
        try:
            self.digest = self._hasher.hexdigest()
            if self._expected_digest not in (None, self.digest):
                raise BlobError(f"the content sent as {self._expected_digest} has the digest {self.digest}")
            self._file.close()
        except BaseException:
            self.abort()
            raise

    def commit(self) -> str:
        """Checks and syncs the content, and only then gives it its name."""
        self.finish()
        self.commit_all([self])
        return self.digest

    @staticmethod
    def commit_all(finished: Sequence[BlobWriter]) -> None:
        """Many small blobs are far quicker to sync together than one by one."""
        try:
            new = [writer for writer in finished if writer._store.missing([writer.digest])]
            sync_paths([writer._partial for writer in new])
            for writer in new:
                os.replace(writer._partial, writer._store.path(writer.digest))
        finally:
            for writer in finished:
                writer.abort()

    def abort(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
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
    """Safe to share between threads and processes. A blob that is present is whole."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory)
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)

    def path(self, digest: str) -> Path:
        if not is_digest(digest):
            raise BlobError(f"{digest!r:.80} is not a SHA-256 digest in lower-case hex")
        return self.directory / digest

    def has(self, digest: str) -> bool:
        return self.path(digest).exists()

    def missing(self, digests: Iterable[str]) -> list[str]:
        """Those that are absent, each once. The others count as new, so that `prune` spares them."""
        absent = []
        for digest in dict.fromkeys(digests):
            try:
                os.utime(self.path(digest))
            except FileNotFoundError:
                absent.append(digest)
        return absent

    def chunks(self, digest: str) -> Iterator[bytes]:
        return read_chunks(self.path(digest))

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
                    if now - status.st_mtime >= (ABANDONED_AFTER_S if is_partial else older_than_s):
                        os.unlink(item.path)
                        freed_bytes += status.st_size
        return freed_bytes
