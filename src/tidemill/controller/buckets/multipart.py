"""Opens, resumes and completes the uploads of large blobs. The store alone says which parts it has."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from tidemill.aws.s3_errors import MISSING_CODES, S3Error
from tidemill.common.s3_address import S3Address
from tidemill.controller.context import Context
from tidemill.files.uploads import PART_BYTES
from tidemill.protocol.objects import IF_ABSENT, Location, Upload
from tidemill.store import objects
from tidemill.store.objects import OpenUpload

if TYPE_CHECKING:
    from tidemill.aws.s3 import S3, Json

MAX_PARTS = 10_000
# Each part takes a signature, so a large object has larger ones.
LARGE_OBJECT_PARTS = 128
NOT_IMPLEMENTED = "NotImplemented"
_PART_FIELDS = ("PartNumber", "ETag", "ChecksumCRC32")
_TAKEN = (409, 412)


class Target(NamedTuple):
    """An object that is to be written."""

    digest: str
    address: S3Address
    size: int
    owner: str = ""  # see OpenUpload
    content_type: str = ""
    may_replace: bool = False

    @property
    def metadata(self) -> dict[str, str]:
        return {"tidemill-output": self.owner, "sha256": self.digest} if self.owner else {}


class TakenError(Exception):
    """Someone else has written that object meanwhile."""


def part_bytes_for(size: int) -> int:
    usual_bytes = 2 * PART_BYTES if size > LARGE_OBJECT_PARTS * PART_BYTES else PART_BYTES
    return max(usual_bytes, -(-size // MAX_PARTS))


def whole_upload(context: Context, target: Target) -> Upload:
    headers = {f"x-amz-meta-{name}": value for name, value in target.metadata.items()}
    headers |= {"Content-Type": target.content_type} if target.content_type else {}
    headers |= IF_ABSENT if _is_conditional(context, target) else {}
    return Upload(target.digest, str(target.address), target.size, headers)


def _is_conditional(context: Context, target: Target) -> bool:
    return not target.may_replace and target.address.bucket not in context.buckets.unconditional


async def advance(context: Context, target: Target, opened: set[OpenUpload]) -> Upload | Location:
    """What is left to send, or else the complete object. `opened` holds the uploads that are still open."""
    database, url, part_bytes = context.store.database, str(target.address), part_bytes_for(target.size)
    known = (
        x for x in objects.uploads_to(database, url) if (x.digest, x.owner) == (target.digest, target.owner)
    )
    upload, parts = next(known, None), None
    if upload:
        parts = await context.buckets.call(_list_parts, target.address, upload.upload_id)
        if parts is None:
            _forget(context, upload, opened)
    if upload is None or parts is None:
        upload, parts = await context.buckets.call(_create, target), {}
    opened.add(upload)
    objects.keep_upload(database, upload, time.time() + context.buckets.resumable_for_s)
    numbers = range(1, -(-target.size // part_bytes) + 1)
    layout = Upload(target.digest, url, target.size, {}, upload.upload_id, part_bytes, [], upload.algorithm)
    layout.parts.extend(n for n in numbers if parts.get(n, {}).get("Size") != len(layout.extent(n)))
    if layout.parts:
        return layout
    listed = [{name: parts[n][name] for name in _PART_FIELDS if parts[n].get(name)} for n in numbers]
    try:
        reply = await _complete(context, target, upload, listed)
    except S3Error as error:
        if error.status in _TAKEN or error.code in MISSING_CODES:
            await abort(context, upload, opened)
            raise TakenError from None
        raise
    _forget(context, upload, opened)
    version = reply.get("VersionId", "null")
    return Location(target.digest, url, target.size, reply["ETag"], "" if version == "null" else version)


async def _complete(context: Context, target: Target, upload: OpenUpload, parts: list[Json]) -> Json:
    def complete(s3: S3, **condition: str) -> Json:
        request = {
            "Key": target.address.key,
            "UploadId": upload.upload_id,
            "MultipartUpload": {"Parts": parts},
        }
        return s3.call("CompleteMultipartUpload", target.address.bucket, **request, **condition)

    try:
        if _is_conditional(context, target):
            return await context.buckets.call(lambda s3: complete(s3, IfNoneMatch="*"))
    except S3Error as error:
        if error.code != NOT_IMPLEMENTED:
            raise
        context.buckets.unconditional.add(target.address.bucket)
    return await context.buckets.call(complete)


async def abort(context: Context, upload: OpenUpload, opened: set[OpenUpload] | None = None) -> None:
    await context.buckets.call(lambda s3: s3.abort_upload(S3Address.parse(upload.url), upload.upload_id))
    _forget(context, upload, opened)


def _forget(context: Context, upload: OpenUpload, opened: set[OpenUpload] | None) -> None:
    objects.forget_upload(context.store.database, upload)
    if opened:
        opened.discard(upload)


def _create(s3: S3, target: Target) -> OpenUpload:
    """CRC32 takes a fifth of the time of MD5, but only a store that repeats its name is known to check it."""
    bucket, key = target.address
    request: dict[str, Any] = {"Key": key, "Metadata": target.metadata}
    request |= {"ContentType": target.content_type} if target.content_type else {}
    try:
        reply = s3.call("CreateMultipartUpload", bucket, ChecksumAlgorithm="CRC32", **request)
    except S3Error as error:
        if error.status not in (400, 501):
            raise
        reply = s3.call("CreateMultipartUpload", bucket, **request)
    algorithm = "crc32" if reply.get("ChecksumAlgorithm") == "CRC32" else "md5"
    return OpenUpload(reply["UploadId"], str(target.address), target.digest, target.owner, algorithm)


def _list_parts(s3: S3, address: S3Address, upload_id: str) -> Mapping[int, Json] | None:
    """By number. None if the upload is gone."""
    parts: dict[int, Json] = {}
    for _ in range(MAX_PARTS):
        try:
            page = s3.call(
                "ListParts",
                address.bucket,
                Key=address.key,
                UploadId=upload_id,
                PartNumberMarker=max(parts, default=0),
            )
        except S3Error as error:
            if error.code in MISSING_CODES:
                return None
            raise
        parts.update((part["PartNumber"], part) for part in page.get("Parts", ()))
        if not page.get("IsTruncated"):
            break
    return parts
