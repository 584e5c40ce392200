"""Cancels a workflow's jobs when Snakemake ends, even by a signal that it cannot catch."""

from __future__ import annotations

import subprocess
import sys
import time

from tidemill.client.client import Client
from tidemill.client.following import LIVE_STATES
from tidemill.client.job_pages import job_rows

# A submission that was under way at the end has been stored by then.
SETTLE_S = 3.0
_DONE = b"done"


def live_jobs(client: Client, tag: str) -> set[str]:
    """The ids of those with the tag in their names."""
    return {row["id"] for s in LIVE_STATES for row in job_rows(client.connection, states=[s], name=tag)}


def cancel_jobs(client: Client, tag: str) -> list[str]:
    # Twice, as a job that goes back to the queue between the two listings is in neither.
    ids = live_jobs(client, tag) | live_jobs(client, tag)
    return client.cancel(*ids) if ids else []


class Watchdog:
    """A process that waits for the end of a pipe from this one."""

    def __init__(self, tag: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, tag],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def dismiss(self) -> None:
        self._process.communicate(_DONE)

    def trigger(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()


if __name__ == "__main__" and sys.stdin.buffer.read() != _DONE:
    with Client() as own_client:
        cancel_jobs(own_client, sys.argv[1])
        time.sleep(SETTLE_S)
        cancel_jobs(own_client, sys.argv[1])
