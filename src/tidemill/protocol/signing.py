"""How a node gets signed addresses. It holds no credentials, so it asks the controller each time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from tidemill.common.attempt_key import AttemptKey

MAX_SIGNED_AT_ONCE = 500


@dataclass(frozen=True)
class ObjectRequest:
    """An HTTP request that is still to be signed."""

    method: str
    url: str  # s3://bucket/key, with the key as it is; or a web address without its secret parts
    query: dict[str, str] = field(default_factory=dict)  # such as versionId or partNumber
    headers: dict[str, str] = field(default_factory=dict)  # those that the signature covers
    # For an input that was replaced: asks for its version with this ETag, or else an empty address.
    earlier_etag: str = ""


@dataclass(frozen=True)
class Sign:
    """From the agent, on behalf of one of its ranks. Answered by Signed."""

    number: int
    key: AttemptKey
    requests: list[ObjectRequest]
    input_id: str = ""  # if they read one of its inputs


@dataclass(frozen=True)
class Signed:
    number: int
    addresses: list[str] = field(default_factory=list, repr=False)  # secrets, one for each request
    problem: str = ""  # why there are none
    may_pass: bool = False  # so that asking again is worth while


class SigningError(OSError):
    """Its text is for the user."""

    def __init__(self, problem: str, *, may_pass: bool = False) -> None:
        super().__init__(problem)
        self.may_pass = may_pass


# Blocks until it has an address for each request. Raises SigningError.
SignRequests = Callable[[list[ObjectRequest]], list[str]]
