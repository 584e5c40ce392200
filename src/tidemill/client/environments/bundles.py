"""Files that go to a node beside the snapshot."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from tidemill.client import blobs
from tidemill.client.connection import Connection
from tidemill.files.blobs import digest_of, file_digest, read_chunks
from tidemill.files.manifest import FILE, Entry, Manifest
from tidemill.model.errors import InputError


class Bundles:
    def __init__(self) -> None:
        self.uploads: dict[str, blobs.OutgoingBlob] = {}

    def add(self, files: Mapping[str, bytes | Path], *, are_programs: bool = False) -> str:
        """Returns the manifest's digest."""
        entries = []
        for name, content in files.items():
            upload = self._add_bytes(content) if isinstance(content, bytes) else self._add_file(content)
            entries.append(
                Entry(name, FILE, 0o755 if are_programs else 0o644, upload.size_bytes, upload.digest)
            )
        return self._add_bytes(Manifest(entries).to_bytes()).digest

    def _add_bytes(self, content: bytes) -> blobs.OutgoingBlob:
        digest = digest_of([content])
        return self.uploads.setdefault(digest, blobs.OutgoingBlob(digest, len(content), lambda: [content]))

    def _add_file(self, path: Path) -> blobs.OutgoingBlob:
        try:
            upload = blobs.OutgoingBlob(file_digest(path), path.stat().st_size, partial(read_chunks, path))
        except OSError as error:
            raise InputError(
                f"The environment needs {path}, which cannot be read: {error.strerror}."
            ) from None
        return self.uploads.setdefault(upload.digest, upload)

    def send(self, connection: Connection) -> None:
        uploads = [self.uploads[digest] for digest in blobs.missing(connection, list(self.uploads))]
        blobs.upload(connection, uploads, "environment")
