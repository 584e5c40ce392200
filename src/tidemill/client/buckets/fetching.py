"""A source for `extract` that reads from a bucket the files that the controller keeps there."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping

from tidemill.client.buckets.signatures import signed_requests
from tidemill.client.connection import Connection
from tidemill.client.read_ahead import ReadAhead
from tidemill.common.progress import Meter
from tidemill.common.records import from_peer
from tidemill.files.blobs import digest_of
from tidemill.files.downloads import ChangedError, DownloadError
from tidemill.files.manifest import Entry, Manifest
from tidemill.files.object_reading import Piece, read_objects
from tidemill.model.errors import TidemillError
from tidemill.protocol.objects import MAX_OBJECTS_AT_ONCE, Location

# After this, the controller is asked to read the bucket, as it may have a way there that this computer lacks.
PATIENCE_S = 10.0


class BucketReadAhead(ReadAhead):
    """`manifests` are those whose files may be in a bucket, by digest."""

    def __init__(
        self,
        connection: Connection,
        entries: Iterable[Entry],
        meter: Meter,
        manifests: Mapping[str, Manifest],
    ) -> None:
        super().__init__(connection, entries, meter)
        self._locations: dict[str, Location] = {}
        self._is_reachable = True
        for name, manifest in manifests.items():
            digests = sorted(manifest.digests() - self._locations.keys())
            for first in range(0, len(digests), MAX_OBJECTS_AT_ONCE):
                question = {"manifest": name, "digests": digests[first : first + MAX_OBJECTS_AT_ONCE]}
                found = from_peer(list[Location], connection.post("/bucket/locations", question))
                self._locations.update((each.digest, each) for each in found)

    def _is_remote(self, digest: str) -> bool:
        return digest in self._locations or super()._is_remote(digest)

    def _stream(self, digest: str, offset: int) -> Iterator[bytes]:
        if location := self._locations.get(digest):
            for _, chunks in self._read([(location, offset)]):
                offset += sum(map(len, chunks))
                yield from chunks
        if location is None or offset < location.size:
            yield from super()._stream(digest, offset)

    def _download(self, digests: list[str]) -> dict[str, bytes]:
        """The first is wanted now. What fails of the others is asked for again, if it is wanted at all."""
        wanted = [
            (self._locations[digest], 0) for digest in dict.fromkeys(digests) if digest in self._locations
        ]
        found: dict[str, bytes] = {}
        try:
            for piece, chunks in self._read(wanted):
                if digest_of(chunks) == piece.location.digest:
                    found[piece.location.digest] = b"".join(chunks)
        except TidemillError:
            if wanted[0][0].digest == digests[0] and digests[0] not in found:
                raise
        rest = [digest for digest in digests if digest not in found]
        is_asked = {digests[0]} if self._is_reachable else set(rest)
        return found | super()._download([x for x in rest if x in is_asked or x not in self._locations])

    def _read(self, wanted: list[tuple[Location, int]]) -> Iterator[tuple[Piece, list[bytes]]]:
        """Ends early if the bucket cannot be read from here."""
        if not (wanted and self._is_reachable):
            return
        try:
            with contextlib.closing(signed_requests(self._connection, PATIENCE_S)) as requests:
                yield from read_objects(wanted, requests, lambda _: None)
        except ChangedError as error:
            raise TidemillError(f"{error} since the job ended, and Tidemill has no other copy.") from None
        except DownloadError:
            self._is_reachable = False
