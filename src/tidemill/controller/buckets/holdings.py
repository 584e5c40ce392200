"""What the home holds in buckets and not on its own disk."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from collections.abc import Collection, Iterable, Iterator

from tidemill.common.s3_address import S3Address, storage_folder_name
from tidemill.controller.context import Context
from tidemill.files.manifest import read_manifest
from tidemill.model.errors import StoreError
from tidemill.protocol.objects import Location
from tidemill.store import objects

LOOKED_UP_AT_ONCE = 5000


def storage_folder(context: Context) -> S3Address | None:
    storage = context.config.storage
    return storage.child(storage_folder_name(context.identity.home_id)).folder() if storage else None


async def locate(context: Context, digests: Iterable[str], manifest: str) -> dict[str, Location]:
    found: dict[str, Location] = {}
    left = iter(digests)
    while batch := list(itertools.islice(left, LOOKED_UP_AT_ONCE)):
        found |= objects.locate(context.store.database, batch, manifest)
        await asyncio.sleep(0)
    return found


def holds_all_files(context: Context, manifest: str) -> bool:
    """In the home or in a bucket."""
    if context.blobs.missing([manifest]):
        return False
    lacking = context.blobs.missing(read_manifest(context.blobs, manifest).digests())
    return rely_on_bucket(context, manifest, lacking)


def rely_on_bucket(context: Context, manifest: str, digests: Collection[str]) -> bool:
    """Whether a bucket has these files of the manifest. If so, pruning spares them for a while."""
    if not digests:
        return True
    if len(objects.locate(context.store.database, digests, manifest)) < len(digests):
        return False
    _keep(context, manifest, digests)
    return True


@contextlib.contextmanager
def collecting(context: Context, manifest: str, digests: Collection[str]) -> Iterator[None]:
    """No record names these yet. They are spared meanwhile, and for long enough afterwards."""
    _keep(context, manifest, ())
    with context.buckets.using([manifest, *digests]):
        try:
            yield
        finally:
            with contextlib.suppress(StoreError):
                _keep(context, manifest, digests)


def _keep(context: Context, manifest: str, digests: Collection[str]) -> None:
    until = time.time() + context.buckets.grace_s
    objects.mark_in_bucket(context.store.database, manifest, until)
    objects.keep(context.store.database, digests, until)
