"""An object or a prefix in a bucket, as in s3://bucket/key."""

from __future__ import annotations

import re
from typing import NamedTuple

SCHEME = "s3://"
MAX_KEY_BYTES = 1024
MAX_PREFIX_BYTES = 700  # so that there is room for what goes below it
# Wider than today's rule, since old buckets and other stores have capitals and underscores.
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{1,253}[A-Za-z0-9]")
JOB_PLACEHOLDER = "{job}"
STORAGE_FOLDER_PREFIX = "tidemill-"
_STORAGE_KEY = re.compile(rf"(?:.*/)?{STORAGE_FOLDER_PREFIX}([0-9a-z]+)/[0-9a-f]{{64}}")
_CONTROL = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")


class S3Address(NamedTuple):
    bucket: str
    key: str = ""  # as it is in the bucket, with no escapes

    @classmethod
    def parse(cls, text: str) -> S3Address:
        """Raises ValueError, with the cause."""
        if text[: len(SCHEME)].lower() != SCHEME:
            raise ValueError(f"{text!r:.200} is not an address such as s3://bucket/prefix")
        bucket, _, key = text[len(SCHEME) :].partition("/")
        if not _BUCKET.fullmatch(bucket):
            raise ValueError(f"{text!r:.200} does not begin with a bucket's name, as s3://bucket/prefix does")
        if problem := key_problem(key):
            raise ValueError(f"{text!r:.200} {problem}")
        return cls(bucket, key)

    def __str__(self) -> str:
        return f"{SCHEME}{self.bucket}/{self.key}" if self.key else f"{SCHEME}{self.bucket}"

    def folder(self) -> S3Address:
        """The prefix of all that lies below it."""
        return self if not self.key or self.key.endswith("/") else S3Address(self.bucket, f"{self.key}/")

    def child(self, path: str) -> S3Address:
        return S3Address(self.bucket, self.folder().key + path)

    def contains(self, other: S3Address) -> bool:
        """By whole names, so s3://b/data does not contain s3://b/data-private."""
        return self.bucket == other.bucket and other.folder().key.startswith(self.folder().key)


def output_prefix(template: str, job_id: str) -> S3Address:
    """Of `--output-to`."""
    return S3Address.parse(template.replace(JOB_PLACEHOLDER, job_id)).folder()


def storage_folder_name(home_id: str) -> str:
    return f"{STORAGE_FOLDER_PREFIX}{home_id}"


def is_storage_key(key: str, home_id: str = "") -> bool:
    """Whether it is named as what this home, or any home, keeps under `storage`."""
    found = _STORAGE_KEY.fullmatch(key)
    return found is not None and home_id in ("", found[1])


def key_problem(key: str) -> str:
    """Why a key is refused, or nothing. Stores and proxies may resolve `..`, and so reach another key."""
    if _CONTROL.search(key):
        return "has a control character, or bytes that are not UTF-8"
    if len(key.encode()) > MAX_KEY_BYTES:
        return f"is longer than the {MAX_KEY_BYTES} bytes that S3 allows"
    if not {".", ".."}.isdisjoint(key.split("/")):
        return "has `.` or `..` as a folder's name"
    return ""
