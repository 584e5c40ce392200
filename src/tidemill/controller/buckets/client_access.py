"""Lets a client move blobs to and from a bucket by signed addresses, or else reads them for it."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tidemill.aws.s3_errors import S3Error
from tidemill.common.s3_address import S3Address
from tidemill.controller.buckets import holdings, multipart
from tidemill.controller.buckets.storage import Storage
from tidemill.controller.buckets.submit_checks import runs_only_on_rented_nodes
from tidemill.controller.context import Context
from tidemill.controller.threads import in_thread
from tidemill.files.blobs import is_digest
from tidemill.files.downloads import ChangedError, DownloadError
from tidemill.files.object_reading import read_objects
from tidemill.model.errors import ConflictError, ForbiddenError, NotFoundError
from tidemill.protocol.objects import Location, Upload
from tidemill.protocol.signing import ObjectRequest, SigningError
from tidemill.store import objects

READ_PATIENCE_S = 30.0


class ClientAccess:
    def __init__(self, context: Context) -> None:
        self._context = context

    def in_bucket(self, manifests: Iterable[str]) -> set[str]:
        return objects.in_bucket(self._context.store.database, manifests)

    async def locate(self, manifest: str, digests: Sequence[str]) -> list[Location]:
        """Of those that the home lacks. Outputs with the same content give it several places."""
        lacking = await in_thread(lambda: self._context.blobs.missing(digests))
        return objects.places_of(self._context.store.database, lacking, manifest)

    async def plan_uploads(
        self, queues: Sequence[str], pools: Sequence[str], sizes: Mapping[str, int]
    ) -> tuple[list[str], list[Upload]]:
        """The digests that `storage` lacks, and the next round. With no round, they are to go to the home."""
        context, folder = self._context, holdings.storage_folder(self._context)
        places = [*((queue, "") for queue in queues), *(("", pool) for pool in pools)]
        if not (folder and places and all(runs_only_on_rented_nodes(context, *place) for place in places)):
            return list(sizes), []
        storage = Storage(context, folder, sizes, context.buckets.resumable_for_s)
        try:
            with context.buckets.using(sizes):
                uploads = await storage.plan()
        except S3Error as error:
            raise ConflictError(f"The config's `storage` cannot be used. {error}") from None
        return list(storage.pending), uploads

    async def sign(self, requests: list[ObjectRequest]) -> list[str]:
        """Only to read an object as it was recorded, or to add one under `storage`."""
        urls = {each.url for each in requests if each.method == "GET"}
        readable: dict[str, list[ObjectRequest]] = {}
        for location in objects.at_urls(self._context.store.database, urls):
            readable.setdefault(location.url, []).append(location.request())
        if not all(each in readable.get(each.url, ()) or self._is_upload(each) for each in requests):
            raise ForbiddenError("That request is for no file of this home. Repeat the command.")
        try:
            return await self._context.buckets.sign(requests)
        except SigningError as error:
            raise ConflictError(str(error)) from None

    def _is_upload(self, request: ObjectRequest) -> bool:
        folder, digest = holdings.storage_folder(self._context), request.url.rpartition("/")[2]
        if not (folder and is_digest(digest) and request.url == str(folder.child(digest))):
            return False
        uploads = [
            Upload(digest, each.url, 0, upload_id=each.upload_id, algorithm=each.algorithm)
            for each in objects.uploads_to(self._context.store.database, request.url)
        ]
        whole = multipart.whole_upload(
            self._context, multipart.Target(digest, S3Address.parse(request.url), 0)
        )
        return any(upload.allows(request) for upload in (whole, *uploads))

    def find(self, digests: Iterable[str], manifest: str = "") -> dict[str, Location]:
        database = self._context.store.database
        found = objects.locate(database, digests := list(digests), manifest)
        others = (objects.locate_anywhere(database, digest) for digest in digests if digest not in found)
        return found | {each.digest: each for each in others if each}

    def chunks(self, location: Location, offset: int = 0) -> Iterator[bytes]:
        """Blocks. For a browser, and for a client that cannot reach the bucket."""
        requests = self._context.buckets.requests(READ_PATIENCE_S)
        hasher = hashlib.sha256()
        try:
            for piece, chunks in read_objects([(location, offset)], requests, lambda _: None):
                for chunk in chunks:
                    hasher.update(chunk)
                if piece.is_last and not offset and hasher.hexdigest() != location.digest:
                    raise DownloadError(f"{location.url} arrived damaged: it does not match its digest")
                yield from chunks
        except (DownloadError, SigningError) as error:
            raise (NotFoundError if isinstance(error, ChangedError) else ConflictError)(f"{error}.") from None
        finally:
            # When a reader hangs up, this runs on the loop.
            threading.Thread(target=requests.close, daemon=True).start()
