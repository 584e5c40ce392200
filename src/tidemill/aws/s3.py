"""Calls to S3, or to the store that botocore's endpoint settings name. All of them block."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import botocore.session
from botocore import UNSIGNED, xform_name
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
from botocore.parsers import ResponseParserError

from tidemill.aws import credentials
from tidemill.aws.s3_errors import CREDENTIAL_CODES, DENIED_CODES, MISSING_CODES, S3Error
from tidemill.aws.s3_translation import translate
from tidemill.aws.service_models import session_lock, shared_loader
from tidemill.aws.signing import BucketEndpoint, Keys, signed_url
from tidemill.common.s3_address import S3Address, key_problem
from tidemill.version import __version__

CONNECT_TIMEOUT_S = 5
READ_TIMEOUT_S = 60
MAX_CONNECTIONS = 16
MAX_ATTEMPTS = 3
MAX_PAGES = 100_000
SIGNED_FOR_S = 900
# Keys in a file may have been replaced, and botocore would keep the old ones for ever.
READ_CREDENTIALS_EVERY_S = 300.0
DEFAULT_REGION = "us-east-1"

Json = dict[str, Any]

_FAILURES = (
    *(BotoCoreError, ClientError, ResponseParserError, RuntimeError, ValueError),
    credentials.MfaCodeNeededError,
)
_CLIENT_CONFIG = Config(
    connect_timeout=CONNECT_TIMEOUT_S,
    read_timeout=READ_TIMEOUT_S,
    retries={"mode": "standard", "total_max_attempts": MAX_ATTEMPTS},
    max_pool_connections=MAX_CONNECTIONS,
    user_agent_extra=f"tidemill/{__version__}",
    signature_version="s3v4",
    # Other stores refuse the checksums that botocore adds unasked.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)
_ARCHIVES = ("GLACIER", "DEEP_ARCHIVE")
_EMPTY = 416  # the answer to a request for the first byte
_PORTS = {"http": ":80", "https": ":443"}


class S3Object(NamedTuple):
    key: str
    size: int
    etag: str  # with its quotes, as If-Match takes it
    version: str = ""  # only from `look_up`, and only in a bucket with versions
    is_archived: bool = False  # only from `list`; it can be read only while it is restored


class S3:
    """Safe to share between threads. With no credentials at all, it reaches public buckets."""

    def __init__(self, profile: str | None = None) -> None:
        self.profile = profile
        self._connection: _Connection | None = None
        self._endpoints: dict[str, BucketEndpoint] = {}
        self._lock = threading.Lock()

    def call(self, operation: str, bucket: str, **parameters: Any) -> Json:
        """`operation` is as in PutObject. Times in the reply stay text. Raises S3Error."""
        return self.call_in(self.endpoint(bucket).region, operation, bucket, **parameters)

    def call_in(self, region: str | None, operation: str, bucket: str, **parameters: Any) -> Json:
        """For a bucket whose region cannot be asked for. None is the profile's own."""
        address = S3Address(bucket, parameters.get("Key") or parameters.get("Prefix") or "")
        connection = None
        try:
            connection = self._connect()
            reply: Json = getattr(connection.client(region), xform_name(operation))(
                Bucket=bucket, **parameters
            )
        except _FAILURES as cause:
            error = translate(cause, operation, address)
            if error.code in DENIED_CODES and connection and connection.is_anonymous:
                error = translate(NoCredentialsError(), operation, address)
            if error.code in CREDENTIAL_CODES:
                self.read_credentials_again()
            raise error from cause
        return reply

    def look_up(self, address: S3Address) -> S3Object | None:
        """None if there is no such object. It reads a byte, as a HEAD needs no KMS key and no restore."""
        try:
            try:
                reply = self.call("GetObject", address.bucket, Key=address.key, Range="bytes=0-0")
            except S3Error as error:
                if error.status != _EMPTY:
                    raise
                reply = self.call("HeadObject", address.bucket, Key=address.key)
        except S3Error as error:
            if error.code in MISSING_CODES:
                return None
            raise
        if body := reply.get("Body"):
            with contextlib.suppress(BotoCoreError), contextlib.closing(body):
                body.read(2)  # to its end, so that the connection is used again
        size = int(reply.get("ContentRange", "").rpartition("/")[2] or reply["ContentLength"])
        version = reply.get("VersionId", "null")
        return S3Object(address.key, size, reply["ETag"], "" if version == "null" else version)

    def abort_upload(self, address: S3Address, upload_id: str) -> None:
        """It may be gone already, and so may its bucket."""
        try:
            self.call("AbortMultipartUpload", address.bucket, Key=address.key, UploadId=upload_id)
        except S3Error as error:
            if error.status != 404:
                raise

    def list(self, prefix: S3Address) -> Iterator[S3Object]:
        """Every object whose key begins with the prefix's, in the order of their keys."""
        for page in self.pages(prefix):
            for each in page.get("Contents", ()):
                yield S3Object(
                    each["Key"], each["Size"], each["ETag"], "", each.get("StorageClass") in _ARCHIVES
                )

    def pages(self, prefix: S3Address, **parameters: Any) -> Iterator[Json]:
        """The replies of ListObjectsV2."""
        for _ in range(MAX_PAGES):
            page = self.call("ListObjectsV2", prefix.bucket, Prefix=prefix.key, **parameters)
            yield page
            if not page.get("IsTruncated"):
                return
            parameters["ContinuationToken"] = page["NextContinuationToken"]
        raise S3Error(f"The listing of {prefix} has more than {MAX_PAGES:,} pages.", "TooManyPages")

    def sign(
        self,
        method: str,
        address: S3Address,
        query: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        lifetime_s: int = SIGNED_FOR_S,
    ) -> str:
        """An address that allows this one request, with these headers. It is a secret."""
        if problem := key_problem(address.key):
            raise S3Error(f"{str(address)!r:.300} {problem}. Rename it.", "InvalidKey")
        endpoint = self.endpoint(address.bucket)
        try:
            keys = self._connect().keys()
        except _FAILURES as cause:
            self.read_credentials_again()
            raise translate(cause, "Signing", address) from cause
        return signed_url(
            endpoint, keys, method, address.key, query or {}, headers or {}, lifetime_s, time.time()
        )

    def endpoint(self, bucket: str) -> BucketEndpoint:
        """Asks the store for the bucket's region, once."""
        if bucket not in self._endpoints:
            region = self._region_of(bucket)
            try:
                client = self._connect().client(region)
                url = urlsplit(client.generate_presigned_url("get_object", {"Bucket": bucket, "Key": "k"}))
            except _FAILURES as cause:
                raise translate(cause, "Signing", S3Address(bucket)) from cause
            host = url.netloc.removesuffix(_PORTS.get(url.scheme, ""))
            self._endpoints[bucket] = BucketEndpoint(url.scheme, host, url.path[:-1], client.meta.region_name)
        return self._endpoints[bucket]

    def default_region(self) -> str:
        try:
            return self._connect().region
        except _FAILURES as cause:
            raise translate(cause, "Reading the AWS profile", S3Address("")) from cause

    def ca_bundle(self) -> str:
        """The file of certificate authorities that the settings name, if they do."""
        try:
            return self._connect().ca_bundle
        except _FAILURES:  # the next call says why
            return ""

    def read_credentials_again(self) -> None:
        self._connection = None

    def _region_of(self, bucket: str) -> str | None:
        """S3 names it also to someone who may not list the bucket. Other stores may name none."""
        try:
            reply: Any = self.call_in(None, "HeadBucket", bucket)
        except S3Error as error:
            cause = error.__cause__
            if error.is_transient or not isinstance(cause, ClientError):
                raise
            if error.code in MISSING_CODES:
                cause.response["Error"] = {"Code": "NoSuchBucket", "Message": "there is no such bucket"}
                raise translate(cause, "HeadBucket", S3Address(bucket)) from cause
            reply = cause.response
        region: str | None = reply["ResponseMetadata"].get("HTTPHeaders", {}).get("x-amz-bucket-region")
        return region or None

    def _connect(self) -> _Connection:
        with self._lock:
            connection = self._connection
            if connection is None or connection.is_stale:
                connection = self._connection = _Connection(self.profile)
            return connection


class _Connection:
    """One reading of the credentials, and the clients that use it."""

    def __init__(self, profile: str | None) -> None:
        self._made_at = time.monotonic()
        self._clients: dict[str, Any] = {}
        with session_lock:
            self._session = session = botocore.session.Session(profile=profile)
            session.register_component("data_loader", shared_loader())
            # Reading each object's time would be most of a listing's work.
            session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
            self.region: str = session.get_config_variable("region") or DEFAULT_REGION
            self.ca_bundle: str = session.get_config_variable("ca_bundle") or ""
            credentials.prepare(session, self.region)
            try:
                credentials.find(session)
                self._credentials: Any = session.get_credentials()
            except NoCredentialsError:
                self._credentials = None

    @property
    def is_anonymous(self) -> bool:
        return self._credentials is None

    @property
    def is_stale(self) -> bool:
        renews_itself = hasattr(self._credentials, "refresh_needed")
        return not renews_itself and time.monotonic() - self._made_at > READ_CREDENTIALS_EVERY_S

    def keys(self) -> Keys | None:
        if self.is_anonymous:
            return None
        frozen = self._credentials.get_frozen_credentials()
        return Keys(frozen.access_key, frozen.secret_key, frozen.token)

    def client(self, region: str | None) -> Any:
        region = region or self.region
        if region not in self._clients:
            config = _CLIENT_CONFIG
            if self.is_anonymous:
                config = config.merge(Config(signature_version=UNSIGNED))
            with session_lock:
                self._clients[region] = self._session.create_client("s3", region, config=config)
        return self._clients[region]
