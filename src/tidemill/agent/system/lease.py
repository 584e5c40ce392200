"""What only a rented machine needs: its lease, its record of power-offs, and word of a spot interruption."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from tidemill.common.filesystem import write_atomically

LEASE_FILE = "/run/tidemill/lease"
POWER_OFFS_FILE = "/run/tidemill/power-offs"
INSTANCE_STORE = "/mnt/tidemill-scratch"
EFS_FOLDER = "/efs"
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


def _request(endpoint: str, method: str, path: str, headers: dict[str, str]) -> tuple[int, str]:
    """The status is 0 if there is no answer."""
    import http.client  # with email and ssl, which a local agent never needs

    url = urlsplit(endpoint)
    try:
        with contextlib.closing(
            http.client.HTTPConnection(url.netloc, timeout=METADATA_TIMEOUT_S)
        ) as channel:
            channel.request(method, url.path.rstrip("/") + path, headers=headers)
            reply = channel.getresponse()
            return reply.status, reply.read(MAX_METADATA_BYTES).decode(errors="replace").strip()
    except (OSError, ValueError, http.client.HTTPException):
        return 0, ""


async def wait_for_spot_notice(endpoint: str) -> str:
    """Returns the notice's text."""
    # A thread of its own, so that the notice never waits behind work on the disk.
    loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1)

    async def request(method: str, path: str, headers: dict[str, str]) -> tuple[int, str]:
        return await loop.run_in_executor(thread, _request, endpoint, method, path, headers)

    token = ""
    while True:
        if not token:
            headers = {"X-aws-ec2-metadata-token-ttl-seconds": str(TOKEN_LIFE_S)}
            status, text = await request("PUT", "/latest/api/token", headers)
            token = text if status == 200 else ""
        if token:
            headers = {"X-aws-ec2-metadata-token": token}
            status, text = await request("GET", "/latest/meta-data/spot/instance-action", headers)
            if status == 200:
                return " ".join(text.split())[:200]
            token = token if status == 404 else ""
        await asyncio.sleep(SPOT_POLL_S)
