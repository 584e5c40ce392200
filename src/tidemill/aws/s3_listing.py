"""Finds out which of many keys exist, in few calls however large their folder is."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from tidemill.aws.s3_errors import S3Error
from tidemill.common.s3_address import S3Address

if TYPE_CHECKING:
    from tidemill.aws.s3 import S3

MAX_CALLS = 100_000
MAX_PAGE_KEYS = 1000
# Reading this many more keys in a listing takes about as long as another call.
KEYS_PER_CALL = 100
MAX_FOLDERS_AT_ONCE = 8


def existing_objects(s3: S3, bucket: str, keys: Iterable[str]) -> dict[str, int]:
    """Their sizes, by key."""
    by_folder: dict[str, list[str]] = {}
    for key in (wanted := sorted(set(keys))):
        by_folder.setdefault(key.rpartition("/")[0], []).append(key)
    if len(by_folder) > 1:
        page = s3.call("ListObjectsV2", bucket, Prefix=_start_of(wanted), MaxKeys=MAX_PAGE_KEYS)
        if not page.get("IsTruncated"):
            sizes = {each["Key"]: each["Size"] for each in page.get("Contents", ())}
            return {key: sizes[key] for key in wanted if key in sizes}
    # A folder at a time, since MinIO skips keys when a listing that starts midway crosses folders.
    with ThreadPoolExecutor(MAX_FOLDERS_AT_ONCE) as threads:
        found = threads.map(lambda keys: _in_one_folder(s3, bucket, keys), by_folder.values())
        return {key: size for sizes in found for key, size in sizes.items()}


def _start_of(ordered: Sequence[str]) -> str:
    return os.path.commonprefix([ordered[0], ordered[-1]])  # noqa: RUF071 (keys are not paths)


def _in_one_folder(s3: S3, bucket: str, ordered: list[str]) -> dict[str, int]:
    """Each listing starts just before the first key that is still in doubt."""
    wanted, doubtful, listed_to = set(ordered), deque(ordered), ""
    found: dict[str, int] = {}
    for _ in range(MAX_CALLS):
        if not doubtful:
            return found
        prefix, after = _start_of(doubtful), max(listed_to, doubtful[0][:-1])
        page = s3.call(
            "ListObjectsV2",
            bucket,
            Prefix=prefix,
            Delimiter="/",
            MaxKeys=min(MAX_PAGE_KEYS, KEYS_PER_CALL * len(doubtful)),
            **({"StartAfter": after} if after.startswith(prefix) and after != prefix else {}),
        )
        sizes = {each["Key"]: each["Size"] for each in page.get("Contents", ())}
        found.update((key, sizes[key]) for key in sizes.keys() & wanted)
        listed_to = max([listed_to, *sizes, *(each["Prefix"] for each in page.get("CommonPrefixes", ()))])
        while doubtful and (doubtful[0] <= listed_to or not page.get("IsTruncated")):
            doubtful.popleft()
    raise S3Error(f"The listing of {S3Address(bucket)} does not end.", "TooManyPages")
