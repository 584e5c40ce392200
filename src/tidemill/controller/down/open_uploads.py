"""Aborts unfinished uploads at `down`: a store charges for their parts, and no listing of keys shows them."""

from __future__ import annotations

from collections.abc import Sequence

from tidemill.aws.s3_errors import S3Error
from tidemill.common.s3_address import S3Address
from tidemill.store.objects import OpenUpload


def abort_uploads(uploads: Sequence[OpenUpload], profile: str | None) -> tuple[list[OpenUpload], list[str]]:
    """Blocks. Returns those that are gone, and a warning for each bucket that still has some."""
    from tidemill.aws.s3 import S3

    s3, aborted = S3(profile), []
    warnings: dict[str, str] = {}
    for upload in uploads:
        address = S3Address.parse(upload.url)
        try:
            if address.bucket not in warnings:
                s3.abort_upload(address, upload.upload_id)
                aborted.append(upload)
        except S3Error as error:
            warnings[address.bucket] = (
                f"the bucket {address.bucket} may still hold unfinished uploads, which cost money. {error} "
                "The next `tidemill down` tries again."
            )
    return aborted, list(warnings.values())
