"""Keeps to the account that a site's machines are in.

Seen with another account's credentials, they would all look terminated while they still ran up a bill.
"""

from __future__ import annotations

import contextlib
import hashlib
import time
from pathlib import Path

from tidemill.model.machines import Fault
from tidemill.providers.base import ProviderError
from tidemill.providers.ec2.aws.errors import AwsError
from tidemill.providers.ec2.aws.session import Aws

ASK_AGAIN_S = 60.0  # after STS did not answer; well within the time that an unlisted machine is given


class AccountPin:
    def __init__(self, aws: Aws, folder: Path) -> None:
        self._aws = aws
        self._file = folder / f"account-{hashlib.sha256(aws.site.key.encode()).hexdigest()[:12]}"
        self._known: tuple[int, str] | None = None  # the account of one reading of the credentials
        self._asked_at = 0.0

    def require(self) -> None:
        """Before anything is done to machines, or concluded from their absence."""
        pinned = self._pinned()
        if pinned and self._account() not in ("", pinned):
            account = self._account()
            self._aws.read_credentials_again()
            raise ProviderError(
                Fault.DENIED,
                f"these AWS credentials are for account {account}, but this home's machines are in {pinned}. "
                "Use that account's credentials, or run `tidemill down` with them before you switch.",
            )

    def pin(self) -> None:
        """Before a launch."""
        self.require()
        if not self._pinned() and (account := self._account()):
            self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._file.write_text(account)

    def release(self) -> None:
        """Once the home has no machine here, any account may be next."""
        with contextlib.suppress(OSError):
            self._file.unlink()

    def _pinned(self) -> str:
        try:
            return self._file.read_text()
        except FileNotFoundError:
            return ""

    def _account(self) -> str:
        """Empty where STS is out of reach, as in a closed VPC."""
        reading = self._aws.credential_readings
        is_due = time.monotonic() - self._asked_at >= ASK_AGAIN_S
        if self._known is None or self._known[0] != reading or (is_due and not self._known[1]):
            try:
                self._known = (reading, str(self._aws.call("sts:GetCallerIdentity")["Account"]))
            except AwsError:
                self._known, self._asked_at = (reading, ""), time.monotonic()
        return self._known[1]
