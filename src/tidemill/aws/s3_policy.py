"""The statements of an IAM policy that let Tidemill use buckets."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from tidemill.common.s3_address import STORAGE_FOLDER_PREFIX, S3Address

_USE = (
    *("s3:AbortMultipartUpload", "s3:GetObject", "s3:GetObjectVersion"),
    *("s3:ListMultipartUploadParts", "s3:PutObject"),
)
_PARTITIONS = {"cn-": "aws-cn", "us-gov-": "aws-us-gov"}


def bucket_statements(
    storage: S3Address | None, others: Sequence[S3Address], region: str
) -> list[dict[str, Any]]:
    """Nothing can be deleted but what homes keep under `storage`."""
    partition = next((name for start, name in _PARTITIONS.items() if region.startswith(start)), "aws")

    def allow(name: str, actions: Sequence[str], resources: Sequence[str]) -> dict[str, Any]:
        arns = sorted({f"arn:{partition}:s3:::{each}" for each in resources})
        return {"Sid": name, "Effect": "Allow", "Action": list(actions), "Resource": arns}

    statements = []
    if places := [*filter(None, [storage]), *others]:
        # An address may also name one object.
        objects = [_literal(each) for each in others if each.key and not each.key.endswith("/")]
        statements += [
            # With no condition on the prefix, or else S3 would answer "denied" for an object that is missing.
            allow(
                "ListBuckets", ["s3:ListBucket", "s3:ListBucketVersions"], [each.bucket for each in places]
            ),
            allow(
                "ReadAndWriteObjects", _USE, [*objects, *(f"{_literal(each.folder())}*" for each in places)]
            ),
        ]
    if storage:
        own = f"{_literal(storage.folder())}{STORAGE_FOLDER_PREFIX}*"
        statements += [
            allow("FindAbandonedUploads", ["s3:ListBucketMultipartUploads"], [storage.bucket]),
            allow("DeleteOnlyUnderStorage", ["s3:DeleteObject", "s3:DeleteObjectVersion"], [own]),
        ]
    return statements


def _literal(address: S3Address) -> str:
    return address.bucket + "/" + re.sub(r"[*?$]", r"${\g<0>}", address.key)
