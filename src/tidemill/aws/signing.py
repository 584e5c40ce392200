"""Signed addresses, by Signature Version 4. botocore's signer is too slow for many small objects."""

from __future__ import annotations

import hashlib
import hmac
import time
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote

_ALGORITHM = "AWS4-HMAC-SHA256"


class BucketEndpoint(NamedTuple):
    scheme: str
    host: str  # as in the Host header
    path: str  # what comes before a key; it ends with a slash
    region: str


class Keys(NamedTuple):
    access_key: str
    secret_key: str
    token: str | None


def signed_url(
    endpoint: BucketEndpoint,
    keys: Keys | None,
    method: str,
    key: str,
    query: Mapping[str, str],
    headers: Mapping[str, str],
    lifetime_s: int,
    now: float,
) -> str:
    """The request must carry exactly these `headers`. Without keys, it is a public object's address."""
    path = endpoint.path + quote(key)
    base = f"{endpoint.scheme}://{endpoint.host}{path}"
    if keys is None:
        return f"{base}?{_encoded(query)}" if query else base
    moment = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(now))
    scope = f"{moment[:8]}/{endpoint.region}/s3/aws4_request"
    signed = sorted([("host", endpoint.host), *((name.lower(), value) for name, value in headers.items())])
    names = ";".join(name for name, _ in signed)
    parameters = _encoded(
        {
            **query,
            "X-Amz-Algorithm": _ALGORITHM,
            "X-Amz-Credential": f"{keys.access_key}/{scope}",
            "X-Amz-Date": moment,
            "X-Amz-Expires": str(lifetime_s),
            "X-Amz-SignedHeaders": names,
            **({"X-Amz-Security-Token": keys.token} if keys.token else {}),
        }
    )
    lines = "".join(f"{name}:{' '.join(value.split())}\n" for name, value in signed)
    request = f"{method}\n{path}\n{parameters}\n{lines}\n{names}\nUNSIGNED-PAYLOAD"
    text = f"{_ALGORITHM}\n{moment}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
    signature = hmac.digest(_signing_key(keys.secret_key, scope), text.encode(), "sha256").hex()
    return f"{base}?{parameters}&X-Amz-Signature={signature}"


def _encoded(query: Mapping[str, str]) -> str:
    return "&".join(f"{name}={_escaped(value)}" for name, value in sorted(query.items()))


@lru_cache(maxsize=64)
def _escaped(value: str) -> str:
    return quote(value, safe="")


@lru_cache(maxsize=8)
def _signing_key(secret_key: str, scope: str) -> bytes:
    key = f"AWS4{secret_key}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return key
