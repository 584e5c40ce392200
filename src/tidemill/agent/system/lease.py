"""What only a rented machine needs: its lease, its record of power-offs, and word of a spot interruption."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import time
from urllib.parse import urlsplit

from tidemill.common.filesystem import write_atomically

LEASE_FILE = "/run/tidemill/lease"
POWER_OFFS_FILE = "/run/tidemill/power-offs"
INSTANCE_STORE = "/mnt/tidemill-scratch"
ENVIRONMENT_FILE = "/etc/environment"

DEFAULT_METADATA_ENDPOINT = "http://169.254.169.254"
SPOT_POLL_S = 2.0
METADATA_TIMEOUT_S = 2.0
MAX_METADATA_BYTES = 16 << 10
MAX_RECORD_BYTES = 1024
TOKEN_LIFE_S = 21600
MAX_RENEWAL_GAP_S = 10.0

_log = logging.getLogger(__name__)


class Lease:
    """A timer that the bootstrap armed powers the machine off once the time in the file has passed."""

    def __init__(self) -> None:
        self._renewed_at = float("-inf")

    def renew(self, lease_s: float) -> None:
        if time.monotonic() - self._renewed_at < min(lease_s / 10, MAX_RENEWAL_GAP_S):
            return
        try:
            write_atomically(LEASE_FILE, f"{int(time.time() + lease_s) + 1}\n", mode=0o644, sync=False)
        except OSError as error:
            _log.error("the lease could not be renewed: %s", error)
        self._renewed_at = time.monotonic()


def power_off_ages_s() -> list[float]:
    """How long ago each of the last few boots ended. The lease's timer keeps that record."""
    try:
        with open(POWER_OFFS_FILE, "rb") as file:
            words = file.read(MAX_RECORD_BYTES).split()
    except OSError:
        return []
    return [round(time.time() - int(word), 3) for word in words if word.isdigit() and len(word) <= 10]


def _setting(name: str) -> str:
    if name in os.environ:
        return os.environ[name]
    value = ""
    with contextlib.suppress(OSError), open(ENVIRONMENT_FILE, errors="replace") as file:
        for line in file:
            key, _, text = line.strip().removeprefix("export ").partition("=")
            value = text.strip("\"'") if key == name else value
    return value


def metadata_endpoint() -> str | None:
    if _setting("AWS_EC2_METADATA_DISABLED").lower() == "true":
        return None
    return _setting("AWS_EC2_METADATA_SERVICE_ENDPOINT") or DEFAULT_METADATA_ENDPOINT


async def _request(endpoint: str, method: str, path: str, header: str) -> tuple[int, str]:
    url = urlsplit(endpoint)
    reader, writer = await asyncio.open_connection(url.hostname, url.port or 80)
    try:
        lines = [f"{method} {url.path.rstrip('/')}{path} HTTP/1.0", f"Host: {url.netloc}", header]
        writer.write("\r\n".join([*lines, "Content-Length: 0", "Connection: close", "", ""]).encode())
        reply = b""
        while len(reply) < MAX_METADATA_BYTES and (data := await reader.read(MAX_METADATA_BYTES)):
            reply += data
    finally:
        writer.close()
    head, _, body = reply.decode(errors="replace").partition("\r\n\r\n")
    return int(head.partition(" ")[2][:3]), body.strip()


async def wait_for_spot_notice(endpoint: str) -> str:
    """Returns the notice's text."""
    token = ""
    while True:
        with contextlib.suppress(OSError, ValueError, asyncio.TimeoutError):
            if not token:
                header = f"X-aws-ec2-metadata-token-ttl-seconds: {TOKEN_LIFE_S}"
                asking = _request(endpoint, "PUT", "/latest/api/token", header)
                status, text = await asyncio.wait_for(asking, METADATA_TIMEOUT_S)
                token = text if status == 200 else ""
            if token:
                header = f"X-aws-ec2-metadata-token: {token}"
                asking = _request(endpoint, "GET", "/latest/meta-data/spot/instance-action", header)
                status, text = await asyncio.wait_for(asking, METADATA_TIMEOUT_S)
                if status == 200:
                    return " ".join(text.split())[:200]
                token = token if status == 404 else ""
        await asyncio.sleep(SPOT_POLL_S)
