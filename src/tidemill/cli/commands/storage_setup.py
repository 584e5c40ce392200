"""What `init` and `doctor` do about the config's `storage`."""

from __future__ import annotations

import contextlib
import hashlib
import ipaddress
import json
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import click

from tidemill.aws.s3_errors import NO_BUCKET, S3Error
from tidemill.aws.s3_probes import check_writable
from tidemill.cli.output import note
from tidemill.common.s3_address import S3Address, storage_folder_name
from tidemill.config.jobs.syntaxes import S3_PREFIX
from tidemill.config.value_types import BadValue
from tidemill.model.errors import InputError

if TYPE_CHECKING:
    from tidemill.aws.s3 import S3
    from tidemill.config.settings import Config
    from tidemill.providers.checks import Finding, Results

NEW, NONE = "new", "none"
ABORT_UPLOADS_AFTER_DAYS = 7
_QUESTION = (
    "Make a private S3 bucket, so that jobs' files do not pass through this computer? "
    "S3 charges about $0.02 for a GB and month."
)


def storage_lines(config: Config, choice: str | None, *, may_ask: bool) -> str:
    """For the end of a first config. Makes the bucket if there is none."""
    regions = [region for pool in config.pools.values() if (region := getattr(pool, "region", None))]
    if choice is None and regions and may_ask and sys.stdin.isatty() and sys.stderr.isatty():
        choice = NEW if click.confirm(_QUESTION, err=True) else NONE
    if choice is None and regions:
        note("Jobs' files will pass through this computer, unless you add `storage: s3://BUCKET`.")
    if choice in (None, NONE):
        return ""
    from tidemill.aws.s3 import S3

    s3, region = S3(config.profile_for_s3), regions[0] if regions else None
    try:
        storage = S3Address(f"tidemill-{os.urandom(6).hex()}") if choice == NEW else S3_PREFIX.read(choice)
        if choice == NEW or not _exists(s3, storage.bucket):
            _make_bucket(s3, storage.bucket, region)
            note(f"Made the bucket {storage.bucket}. `tidemill down` leaves it, with the results in it.")
        else:
            check_writable(s3, storage.child(storage_folder_name(NEW)))
    except BadValue as problem:
        raise InputError(f"--storage: {problem} Or give {NEW} or {NONE}.") from None
    except S3Error as error:
        raise InputError(f"{error} Nothing was written: `--storage {NONE}` does without a bucket.") from None
    profile = f"s3_profile: {json.dumps(s3.profile)}\n" if s3.profile else ""
    comment = "# The files of rented machines go through this bucket."
    return f"\n{comment}\nstorage: {json.dumps(str(storage))}\n{profile}"


def _exists(s3: S3, bucket: str) -> bool:
    try:
        s3.endpoint(bucket)
    except S3Error as error:
        if error.code != NO_BUCKET:
            raise
        return False
    return True


def _make_bucket(s3: S3, bucket: str, region: str | None) -> None:
    """AWS makes it private and encrypted."""
    from tidemill.aws.s3 import DEFAULT_REGION

    region = region or s3.default_region()
    place = {} if region == DEFAULT_REGION else {"CreateBucketConfiguration": {"LocationConstraint": region}}
    s3.call_in(region, "CreateBucket", bucket, **place)
    # For uploads that a deleted home leaves. Not every store has such rules.
    rule = {"DaysAfterInitiation": ABORT_UPLOADS_AFTER_DAYS}
    rules = [
        {"ID": "abort-uploads", "Status": "Enabled", "Filter": {}, "AbortIncompleteMultipartUpload": rule}
    ]
    with contextlib.suppress(S3Error):
        s3.call_in(region, "PutBucketLifecycleConfiguration", bucket, LifecycleConfiguration={"Rules": rules})


def check_storage(config: Config, home_id: str) -> Iterator[Finding]:
    from tidemill.aws.s3 import S3
    from tidemill.providers.checks import ERROR, Finding

    assert config.storage
    folder = config.storage.child(storage_folder_name(home_id)).folder()
    try:
        for status, message in _check(S3(config.profile_for_s3), folder, config):
            yield Finding("", "storage", status, message)
    except (S3Error, OSError) as error:
        yield Finding("", "storage", ERROR, str(error))


def _check(s3: S3, folder: S3Address, config: Config) -> Results:
    from tidemill.providers.checks import OK, WARNING

    check_writable(s3, folder)
    s3.call("ListMultipartUploads", folder.bucket, Prefix=folder.key, MaxUploads=1)
    keeps_versions = _write_read_and_delete(s3, folder)
    yield OK, f"{folder} can be written, read and pruned"
    if keeps_versions:
        yield WARNING, "the bucket keeps versions, which you pay for. Add a rule that expires old versions."
    endpoint = s3.endpoint(folder.bucket)
    host = urlsplit(f"//{endpoint.host}").hostname or ""
    rented = [pool for pool in config.pools.values() if pool.capabilities.costs_money]
    if not rented:
        yield WARNING, "no pool rents machines, so nothing goes through it."
    elif _is_loopback(host):
        yield (
            WARNING,
            f"rented machines cannot reach {endpoint.host}. Give the store an address that they can.",
        )
    for pool in rented if ".amazonaws." in host else ():
        if others := [region for region in pool.by_region if region not in ("", endpoint.region)]:
            region = " and ".join(others)
            cure = "" if endpoint.region in pool.by_region else f" Use a bucket in {others[0]}."
            cause = f"the bucket is in {endpoint.region}, and the pool {pool.name} in {region}"
            yield WARNING, f"{cause}, so AWS charges for each byte between them.{cure}"


def _write_read_and_delete(s3: S3, folder: S3Address) -> bool:
    """By signed addresses, as a node would. Returns whether the bucket keeps versions."""
    from tidemill.files.http_client import Connections, HttpError, error_of

    content = os.urandom(32)
    address = folder.child(hashlib.sha256(content).hexdigest())
    # First, so that nothing is left behind where deleting is denied.
    if marker := s3.call("DeleteObject", address.bucket, Key=address.key).get("VersionId"):
        s3.call("DeleteObject", address.bucket, Key=address.key, VersionId=marker)
    with contextlib.closing(Connections({**os.environ, "AWS_CA_BUNDLE": s3.ca_bundle()})) as connections:
        try:
            reply = connections.request("PUT", s3.sign("PUT", address), {}, content)
            if reply.status != 200:
                raise error_of(reply)
            version = reply.getheader("x-amz-version-id", "null")
            pinned = {} if version == "null" else {"VersionId": version}
            try:
                if connections.get(s3.sign("GET", address), {}).read() != content:
                    raise HttpError("it came back changed")
            finally:
                s3.call("DeleteObject", address.bucket, Key=address.key, **pinned)
        except HttpError as error:
            cure = "`tidemill iam-policy` prints the permissions to grant."
            raise OSError(f"an object in {folder} cannot be written and read: {error}. {cure}") from None
    return bool(pinned)


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
