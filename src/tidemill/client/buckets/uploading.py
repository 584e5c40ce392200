"""Sends a job's files straight to `storage`, if the job can only run on rented nodes."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tidemill.client.blobs import BATCH_BLOBS, OutgoingBlob
from tidemill.client.connection import Connection
from tidemill.common.progress import UPLOAD, Meter
from tidemill.common.records import from_peer
from tidemill.common.waiting import Backoff
from tidemill.model.errors import NotFoundError
from tidemill.model.resources import MIB
from tidemill.model.spec import JobSpec

if TYPE_CHECKING:
    from tidemill.protocol.objects import Upload

# Less than this is not worth the question. The controller passes it on.
LEAST_BYTES = MIB
MAX_ROUNDS_WITHOUT_HEADWAY = 4


def upload_to_storage(
    connection: Connection, specs: Sequence[JobSpec], blobs: Sequence[OutgoingBlob], what: str
) -> list[OutgoingBlob]:
    """Returns those that must go to the controller. A file that has changed is among them."""
    files = [blob for blob in blobs if blob.path]
    if (total_bytes := sum(blob.size_bytes for blob in files)) < LEAST_BYTES:
        return list(blobs)
    places = {
        "queues": sorted({spec.queue for spec in specs if not spec.pool}),
        "pools": sorted({spec.pool for spec in specs if spec.pool}),
    }
    stored: set[str] = set()
    # A server of the first release lacks the route.
    with connection.meters.measure(UPLOAD, what, total_bytes) as meter, contextlib.suppress(NotFoundError):
        for first in range(0, len(files), BATCH_BLOBS):
            batch = {blob.digest: blob for blob in files[first : first + BATCH_BLOBS]}
            left = _upload_batch(connection, places, batch, meter)
            stored.update(batch.keys() - left.keys())
            if left:
                break
    return [blob for blob in blobs if blob.digest not in stored]


def _upload_batch(
    connection: Connection, places: dict[str, list[str]], left: dict[str, OutgoingBlob], meter: Meter
) -> dict[str, OutgoingBlob]:
    """Returns those that the store has not confirmed."""
    end_bytes = meter.read().done_bytes + sum(blob.size_bytes for blob in left.values())
    least, failures, backoff = (math.inf, 0), 0, Backoff(0.1, 2.0)
    while True:
        sizes = {digest: blob.size_bytes for digest, blob in left.items()}
        plan = connection.post("/bucket/uploads", {"sizes": sizes, **places})
        left = {digest: left[digest] for digest in plan["missing"]}
        if not plan["uploads"]:
            meter.skip(0 if left else end_bytes - meter.read().done_bytes)
            return left
        from tidemill.protocol.objects import Upload

        uploads = from_peer(list[Upload], plan["uploads"])
        missing_bytes = sum(sizes[digest] for digest in left) - sum(x.size - x.missing_bytes for x in uploads)
        meter.skip(end_bytes - missing_bytes - meter.read().done_bytes)
        failures = 0 if (missing_bytes, len(left)) < least else failures + 1
        least = min(least, (missing_bytes, len(left)))
        if failures:
            backoff.sleep()
        if failures == MAX_ROUNDS_WITHOUT_HEADWAY or not _send(connection, uploads, left, meter):
            return left


def _send(
    connection: Connection, planned: list[Upload], blobs: dict[str, OutgoingBlob], meter: Meter
) -> bool:
    """False if a file has changed."""
    from tidemill.client.buckets.signatures import signed_requests
    from tidemill.files import uploads
    from tidemill.files.blobs import BlobError

    with contextlib.closing(signed_requests(connection, uploads.PATIENCE_S)) as requests:
        try:
            uploads.send_objects(
                planned, lambda digest: blobs[digest].path, requests, meter.advance, verify=True
            )
        except BlobError:
            return False
    return True
