"""How a call to S3 can fail. This loads no botocore."""

from __future__ import annotations

from tidemill.model.errors import InputError, TidemillError, UnavailableError

NO_ANSWER = "NoAnswer"
NO_CREDENTIALS = "NoCredentials"
NO_BUCKET = "NoSuchBucket"
# The reply to a HEAD has no body, so its code is its status.
MISSING_CODES = frozenset({"404", "NoSuchKey", "NoSuchVersion", "NoSuchUpload"})
DENIED_CODES = frozenset({"403", "AccessDenied", "AllAccessDisabled"})
CREDENTIAL_CODES = frozenset(
    {NO_CREDENTIALS, "ExpiredToken", "InvalidToken", "InvalidTokenId", "TokenRefreshRequired"}
    | {"InvalidAccessKeyId", "SignatureDoesNotMatch", "RequestTimeTooSkewed"}
)
_TRANSIENT_CODES = frozenset({NO_ANSWER, "RequestTimeout", "SlowDown", "OperationAborted", "429"})


class S3Error(TidemillError):
    """Its message never holds a signed address."""

    def __init__(self, message: str, code: str, status: int = 0) -> None:
        super().__init__(message)
        self.code = code
        self.status = status

    @property
    def is_transient(self) -> bool:
        """The same call may work later, if need be after someone has renewed the credentials."""
        return self.status >= 500 or self.code in _TRANSIENT_CODES or self.code in CREDENTIAL_CODES

    def as_refusal(self) -> TidemillError:
        """What a submit answers."""
        is_down = self.is_transient and self.code not in CREDENTIAL_CODES
        return (UnavailableError if is_down else InputError)(str(self))
