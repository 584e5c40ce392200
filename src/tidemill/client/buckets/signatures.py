"""Asks the controller for signed addresses."""

from __future__ import annotations

import functools
import os

from tidemill.client.connection import Connection
from tidemill.common.records import fields_of
from tidemill.files.signed_requests import SignedRequests
from tidemill.protocol.signing import ObjectRequest
from tidemill.schema import wire


def signed_requests(connection: Connection, patience_s: float) -> SignedRequests:
    return SignedRequests(functools.partial(_sign, connection.follower()), os.environ, patience_s)


def _sign(connection: Connection, requests: list[ObjectRequest]) -> list[str]:
    body = wire.dumps({"requests": [fields_of(each) for each in requests]})

    def ask() -> list[str]:
        with connection.open(
            "POST", "/bucket/signatures", body, headers={"Content-Type": "application/json"}
        ) as reply:
            return reply.read().decode().split("\n")

    return connection.retrying(ask)
