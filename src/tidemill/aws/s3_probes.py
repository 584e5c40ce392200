"""Tries whether a prefix can be used, and leaves no object there."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from tidemill.common.s3_address import S3Address

if TYPE_CHECKING:
    from tidemill.aws.s3 import S3


def check_writable(s3: S3, folder: S3Address) -> None:
    """Raises S3Error. Opening an upload takes the same permission as writing an object."""
    bucket, key = folder.child(f".tidemill-check-{os.urandom(8).hex()}")
    s3.call("ListObjectsV2", bucket, Prefix=key, MaxKeys=1)
    upload = {"Key": key, "UploadId": s3.call("CreateMultipartUpload", bucket, Key=key)["UploadId"]}
    try:
        s3.call("ListParts", bucket, **upload)
    finally:
        s3.call("AbortMultipartUpload", bucket, **upload)
