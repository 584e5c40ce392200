"""Deletes what this home put under `storage` and no longer needs, and aborts its abandoned uploads."""

from __future__ import annotations

import logging
import time
from collections import defaultdict
from collections.abc import Collection, Container
from typing import TYPE_CHECKING

from tidemill.aws.s3_errors import NO_BUCKET, S3Error
from tidemill.common.s3_address import S3Address, is_storage_key
from tidemill.controller.buckets import multipart
from tidemill.controller.buckets.holdings import storage_folder
from tidemill.controller.context import Context
from tidemill.model.errors import StoreError
from tidemill.protocol.objects import Location
from tidemill.store import objects
from tidemill.store.objects import OpenUpload

if TYPE_CHECKING:
    from tidemill.aws.s3 import S3

log = logging.getLogger(__name__)

MAX_DELETED_AT_ONCE = 1000
# A crash or a restore leaves objects that have no row. Only a listing finds them, and each page costs money.
LIST_EVERY_S = 6 * 3600.0


def _forget_manifests(context: Context, in_use: Container[str], as_of: float) -> None:
    """What `--output-to` wrote stays in its bucket."""
    names = objects.unkept_manifests(context.store.database, as_of)
    unused = [name for name in names if name not in in_use and name not in context.buckets.in_use]
    objects.forget_manifests(context.store.database, unused)


async def prune_buckets(context: Context, needed: Container[str], as_of: float) -> None:
    """`needed` has the digests that were in use at `as_of`."""
    if context.buckets.is_pruning:
        return
    context.buckets.is_pruning, problems = True, []
    try:
        _forget_manifests(context, needed, as_of)
        problems += await _delete_objects(context, needed, as_of)
        problems += await _abort_uploads(context)
        await _adopt_strays(context)
    except (S3Error, StoreError) as error:
        problems.append(str(error))
    finally:
        context.buckets.is_pruning = False
    context.problems.pop("pruning", None)
    if problems:
        context.problems["pruning"] = f"Old files cannot be deleted from a bucket just now. {problems[0]}"
        log.warning("%s", context.problems["pruning"])


async def _delete_objects(context: Context, needed: Container[str], as_of: float) -> list[str]:
    """A bucket that fails does not keep the others from being pruned."""
    database, buckets, after_url = context.store.database, context.buckets, ""
    problems: dict[str, str] = {}
    while True:
        async with buckets.deleting:
            if not (batch := objects.unkept(database, as_of, after_url, MAX_DELETED_AT_ONCE)):
                return list(problems.values())
            after_url, by_bucket = batch[-1].url, defaultdict(list)
            for each in (x for x in batch if x.digest not in needed and x.digest not in buckets.in_use):
                address = S3Address.parse(each.url)
                # A copy of a home has rows for the objects of the original, which are not its to delete.
                is_own = is_storage_key(address.key, context.identity.home_id)
                by_bucket[address.bucket if is_own else ""].append(each)
            for bucket, unused in by_bucket.items():
                try:
                    if bucket and bucket not in problems:
                        await buckets.call(_delete, bucket, unused)
                except S3Error as error:
                    if error.code != NO_BUCKET:
                        problems[bucket] = str(error)
                if bucket not in problems:
                    objects.forget(database, [each.url for each in unused])


def _delete(s3: S3, bucket: str, locations: Collection[Location]) -> None:
    """By version where there is one, or a bucket that keeps versions would go on charging for it."""
    listed = [
        {"Key": S3Address.parse(each.url).key, **({"VersionId": each.version} if each.version else {})}
        for each in locations
    ]
    try:
        errors = s3.call("DeleteObjects", bucket, Delete={"Objects": listed, "Quiet": True}).get("Errors", ())
    except S3Error as error:
        if error.status not in (400, 501):  # some stores lack this call, or the checksum that it is sent with
            raise
        errors = [{"Key": each["Key"], **each} for each in listed]
    # One by one, a refusal has its usual words.
    refused = {each["Key"] for each in errors}
    for each in listed:
        if each["Key"] in refused:
            s3.call("DeleteObject", bucket, **each)


async def _abort_uploads(context: Context) -> list[str]:
    problems: dict[str, str] = {}
    for upload in objects.unkept_uploads(context.store.database, time.time()):
        bucket = S3Address.parse(upload.url).bucket
        try:
            if upload.digest not in context.buckets.in_use and bucket not in problems:
                await multipart.abort(context, upload)
        except S3Error as error:
            problems[bucket] = str(error)
    return list(problems.values())


async def _adopt_strays(context: Context) -> None:
    """Gives them rows, so that those that nothing uses are deleted after the retention."""
    folder, buckets, database = storage_folder(context), context.buckets, context.store.database
    if not folder or time.time() - buckets.listed_at < min(LIST_EVERY_S, context.config.retention_s):
        return
    own_id, until = context.identity.home_id, time.time() + context.config.retention_s
    pages = await buckets.call(lambda s3: s3.pages(folder))
    while page := await buckets.call(lambda _: next(pages, None)):
        sizes = {
            str(S3Address(folder.bucket, each["Key"])): each["Size"]
            for each in page.get("Contents", ())
            if is_storage_key(each["Key"], own_id)
        }
        strays = sizes.keys() - {each.url for each in objects.at_urls(database, sizes)}
        objects.add(
            database, [Location(url.rpartition("/")[2], url, sizes[url]) for url in strays], "", until
        )
    listing = await buckets.call(lambda s3: s3.call("ListMultipartUploads", folder.bucket, Prefix=folder.key))
    for each in listing.get("Uploads", ()):
        url = str(S3Address(folder.bucket, each["Key"]))
        known = {upload.upload_id for upload in objects.uploads_to(database, url)}
        if is_storage_key(each["Key"], own_id) and each["UploadId"] not in known:
            objects.keep_upload(database, OpenUpload(each["UploadId"], url, "", "", ""), until)
    buckets.listed_at = time.time()
