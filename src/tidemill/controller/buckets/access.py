"""The controller's client for S3, and the buckets that a team's users may reach through it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from tidemill.common.s3_address import S3Address
from tidemill.config.settings import Config
from tidemill.model.errors import ForbiddenError
from tidemill.model.jobs import Submission
from tidemill.model.spec import Caller

if TYPE_CHECKING:
    from tidemill.aws.s3 import S3


class BucketAccess:
    def __init__(self, config: Callable[[], Config]) -> None:
        self._config = config
        self._s3: S3 | None = None

    @property
    def s3(self) -> S3:
        """Use it in a thread: its calls block, and the first use loads botocore."""
        from tidemill.aws.s3 import S3

        profile = self._config().s3_profile
        if self._s3 is None or self._s3.profile != profile:
            self._s3 = S3(profile)
        return self._s3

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
