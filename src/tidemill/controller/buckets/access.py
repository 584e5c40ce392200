"""The controller's client for S3, who may use it for what, and what its transfers share."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from tidemill.aws.s3_errors import S3Error
from tidemill.common.progress import Meter
from tidemill.common.s3_address import S3Address
from tidemill.config.settings import Config
from tidemill.controller.threads import in_thread
from tidemill.files.signed_requests import SignedRequests
from tidemill.model.errors import ForbiddenError
from tidemill.model.jobs import Submission
from tidemill.model.spec import Caller
from tidemill.protocol.signing import ObjectRequest, SigningError

if TYPE_CHECKING:
    from tidemill.aws.s3 import S3

MIN_GRACE_S = 10.0
MAX_GRACE_S = 3600.0
MAX_RESUMABLE_S = 86400.0
MAX_CA_BUNDLE_BYTES = 4 << 20
# The file may hold a private key too.
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----\n?")

_T = TypeVar("_T")


class BucketAccess:
    def __init__(self, config: Callable[[], Config]) -> None:
        self._config = config
        self._s3: S3 | None = None
        self.unconditional: set[str] = set()  # buckets whose store does not know If-None-Match
        self.checked_at: dict[str, float] = {}  # by prefix: when it was last found to be writable
        self.claims: dict[str, str] = {}  # by url: the owner of the output that is on its way there
        self.sendings: dict[frozenset[str], tuple[asyncio.Task[str], Meter]] = {}  # from the home, by digests
        self.in_use: Counter[str] = Counter()  # digests that transfers under way count on
        self.deleting = asyncio.Lock()
        self.is_pruning = False
        self.listed_at = 0.0  # of `storage`, by the pruning

    @property
    def s3(self) -> S3:
        """Use it in a thread: its calls block, and the first use loads botocore."""
        from tidemill.aws.s3 import S3

        profile = self._config().profile_for_s3
        if self._s3 is None or self._s3.profile != profile:
            self._s3 = S3(profile)
        return self._s3

    @property
    def grace_s(self) -> float:
        """For how long an object is kept that no manifest names yet."""
        return min(MAX_GRACE_S, self.resumable_for_s)

    @property
    def resumable_for_s(self) -> float:
        """For how long a transfer that was cut short can go on from there."""
        return min(MAX_RESUMABLE_S, max(MIN_GRACE_S, self._config().retention_s))

    async def call(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """In a thread. It gets the client before its arguments."""
        return await in_thread(lambda: function(self.s3, *arguments))

    async def sign(self, requests: list[ObjectRequest]) -> list[str]:
        return await in_thread(lambda: self.sign_blocking(requests))

    def sign_blocking(self, requests: list[ObjectRequest]) -> list[str]:
        """The caller has checked that they are allowed. Raises SigningError."""
        s3 = self.s3
        try:
            return [s3.sign(x.method, S3Address.parse(x.url), x.query, x.headers) for x in requests]
        except S3Error as error:
            raise SigningError(str(error).rstrip("."), may_pass=error.is_transient) from None

    def requests(self, patience_s: float) -> SignedRequests:
        """For the controller's own transfers. Blocks."""
        variables = {**os.environ, "AWS_CA_BUNDLE": self.s3.ca_bundle()}
        return SignedRequests(self.sign_blocking, variables, patience_s)

    async def authorities(self) -> str:
        """The certificates by which the controller trusts the store, for a node to do the same."""

        def read(s3: S3) -> str:
            with (
                contextlib.suppress(OSError),
                open(s3.ca_bundle(), encoding="ascii", errors="ignore") as file,
            ):
                return "".join(_CERTIFICATE.findall(file.read(MAX_CA_BUNDLE_BYTES)))
            return ""

        return await self.call(read)

    @contextlib.contextmanager
    def using(self, digests: Collection[str]) -> Iterator[None]:
        """No deletion of these begins meanwhile. One that has begun is waited for by `wait_for_deletions`."""
        self.in_use.update(iter(digests))
        try:
            yield
        finally:
            self.in_use -= Counter(iter(digests))

    async def wait_for_deletions(self) -> None:
        async with self.deleting:
            pass

    def check_allowed(self, address: S3Address, caller: Caller | Submission) -> None:
        """Whoever came with a token would otherwise reach all that the server's credentials do."""
        if not caller.remote:
            return
        config = self._config()
        if not any(listed.contains(address) for listed in config.buckets):
            listing = ", ".join(map(str, config.buckets)) or "none"
            raise ForbiddenError(
                f"{address} is not among the buckets that this server's users may reach ({listing}). "
                "Ask an admin to add it to `buckets` in config.yaml."
            )
