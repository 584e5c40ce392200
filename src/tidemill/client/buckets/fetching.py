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
from tidemill.files.extract import ContentGoneError
from tidemill.files.manifest import Entry, Manifest
from tidemill.files.object_reading import Piece, read_objects
from tidemill.protocol.objects import MAX_OBJECTS_AT_ONCE, Location

# After this, the controller is asked to read the bucket, as it may have a way there that this computer lacks.
PATIENCE_S = 10.0
# Outputs with the same content stand in for each other, if the user has changed or deleted one.
MAX_PLACES = 8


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
        self._locations: dict[str, list[Location]] = {}  # by digest: those that are still to be tried
        self._changes: dict[str, str] = {}  # by digest: what became of the last one that was
        self._is_reachable = True
        for name, manifest in manifests.items():
            digests = sorted(x for x in manifest.digests() if len(self._locations.get(x, ())) < MAX_PLACES)
            for first in range(0, len(digests), MAX_OBJECTS_AT_ONCE):
                question = {"manifest": name, "digests": digests[first : first + MAX_OBJECTS_AT_ONCE]}
                found = from_peer(list[Location], connection.post("/bucket/locations", question))
                for each in reversed(found):
                    places = self._locations.setdefault(each.digest, [])
                    if len(places) < MAX_PLACES and each not in places:
                        places.append(each)

    def __call__(self, digest: str) -> Iterable[bytes]:
        chunks = super().__call__(digest)
        self._check_not_gone(digest)
        return chunks

    def _check_not_gone(self, digest: str) -> None:
        if self._locations.get(digest) == []:
            raise ContentGoneError(self._changes[digest])

    def _is_remote(self, digest: str) -> bool:
        return digest in self._locations or super()._is_remote(digest)

    def _stream(self, digest: str, offset: int) -> Iterator[bytes]:
        while self._is_reachable and (places := self._locations.get(digest)):
            location = places[0]
            for _, chunks in self._read([(location, offset)]):
                if not chunks:
                    break
                offset += sum(map(len, chunks))
                yield from chunks
            if offset >= location.size:
                return
        self._check_not_gone(digest)
        yield from super()._stream(digest, offset)

    def _download(self, digests: list[str]) -> dict[str, bytes]:
        """The first is wanted now. What arrives damaged of the others is asked for again, if it is wanted."""
        found: dict[str, bytes] = {}
        tried: set[Location] = set()
        while wanted := [
            places[0]
            for digest in dict.fromkeys(digests)
            if (places := self._locations.get(digest)) and places[0] not in tried
        ]:
            tried.update(wanted)
            for piece, chunks in self._read([(each, 0) for each in wanted]):
                if digest_of(chunks) == piece.location.digest:
                    found[piece.location.digest] = b"".join(chunks)
        found |= {digest: b"" for digest in digests if self._locations.get(digest) == []}  # never written
        rest = [digest for digest in digests if digest not in found]
        is_asked = {digests[0]} if self._is_reachable else set(rest)
        return found | super()._download([x for x in rest if x in is_asked or x not in self._locations])

    def _read(self, wanted: list[tuple[Location, int]]) -> Iterator[tuple[Piece, list[bytes]]]:
        """Ends early if the bucket cannot be read from here."""
        if not self._is_reachable:
            return
        try:
            with contextlib.closing(signed_requests(self._connection, PATIENCE_S)) as requests:
                yield from read_objects(wanted, requests, lambda _: None, self._give_up)
        except DownloadError:
            self._is_reachable = False

    def _give_up(self, location: Location, change: ChangedError) -> None:
        self._locations[location.digest].remove(location)
        self._changes[location.digest] = str(change)
