"""A handle on one job or array."""

from __future__ import annotations

import codecs
import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from tidemill.client.connection import Connection
from tidemill.client.following import LIVE_STATES, LONG_POLL_S, STREAMS, LogFollower, look_up, poll, read_log
from tidemill.client.job_pages import job_rows
from tidemill.client.outputs import Fetched, checked_globs, choose_part, fetch_outputs
from tidemill.client.reports.results import notes_on, result_table
from tidemill.common import notices
from tidemill.model.errors import InputError
from tidemill.schema import views


class Job:
    """Its properties ask the controller each time; `info()` gets them all at once."""

    def __init__(self, connection: Connection, job_id: str) -> None:
        self._connection = connection
        self.id = job_id

    def __repr__(self) -> str:
        return f"Job({self.id!r})"

    def __str__(self) -> str:
        return self.id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def info(self) -> views.JobView:
        return look_up(self._connection, self.id)

    @property
    def name(self) -> str | None:
        return self.info().name

    @property
    def state(self) -> str:
        return self.info().state

    @property
    def reason(self) -> str | None:
        return self.info().reason

    @property
    def exit_code(self) -> int | None:
        return self.info().exit_code

    @property
    def attempts(self) -> int:
        return self.info().attempts

    @property
    def cost_usd(self) -> float:
        return self.info().cost_usd

    def members(self) -> list[Job]:
        """Of an array, in order; none for a plain job."""
        if self.info().members is None:
            return []
        return [Job(self._connection, row["id"]) for row in job_rows(self._connection, array_id=self.id)]

    def wait(self, timeout: float | None = None) -> Job:
        """Returns once it has ended, in whichever state. Raises TimeoutError after `timeout` seconds."""
        connection = self._connection.follower()
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            job = poll(connection, self.id, max(0.0, min(LONG_POLL_S, deadline - time.monotonic())))
            if job.state not in LIVE_STATES:
                return self
            if time.monotonic() >= deadline:
                raise TimeoutError(f"Job {self.id} is still {job.state} after {timeout:g} s.")

    def logs(
        self, stream: str | None = None, *, attempt: int | None = None, rank: int = 0, tail: int | None = None
    ) -> str:
        """What it wrote so far: "stdout", "stderr", or by default one after the other.

        `tail` keeps only that many lines at the end of each.
        """
        chunks = [
            chunk
            for job in self.members() or [self]
            for name in ([stream] if stream else STREAMS)
            for chunk in job.iter_log(name, attempt=attempt, rank=rank, tail=tail)
        ]
        return b"".join(chunks).decode(errors="replace")

    def iter_log(
        self,
        stream: str = "stdout",
        *,
        attempt: int | None = None,
        rank: int = 0,
        follow: bool = False,
        tail: int | None = None,
    ) -> Iterator[bytes]:
        """The exact bytes of one attempt's stream, in pieces."""
        if stream not in STREAMS:
            raise InputError(f"The stream must be 'stdout' or 'stderr', not {stream!r}.")
        return read_log(
            self._connection.follower(), self.id, stream, attempt=attempt, rank=rank, follow=follow, tail=tail
        )

    def follow(self, stdout: TextIO | None = None, stderr: TextIO | None = None) -> Job:
        """Prints the logs of all attempts and ranks as they come, and returns once it has ended."""
        files = {"stdout": stdout or sys.stdout, "stderr": stderr or sys.stderr}
        decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in STREAMS}

        def show(stream: str, chunk: bytes) -> None:
            files[stream].write(decoders[stream].decode(chunk))
            files[stream].flush()

        follower = LogFollower(self._connection, show)
        for job in self.members() or [self]:
            follower.follow(job.id)
        return self

    def fetch(
        self,
        to: str | os.PathLike[str] = ".",
        *,
        only: str | Sequence[str] = (),
        live: bool = False,
        checkpoint: bool = False,
        source: bool = False,
    ) -> Fetched:
        """Writes the outputs into a folder, or else the last checkpoint, or the snapshot that it ran.

        A file changed since the submit is kept: see `conflicts`. `only` takes globs. With `live`, a job that
        still runs gives what it has written so far.
        """
        part = choose_part(checkpoint=checkpoint, source=source, live=live)
        folder, globs = Path(to).expanduser(), checked_globs(only)
        if live:
            from tidemill.client.live_outputs import fetch_live

            return fetch_live(self._connection, self.info(), folder, globs)
        return fetch_outputs(self._connection, self.info(), folder, part, only=globs)

    def results(
        self, file: str | os.PathLike[str] | None = None, *, sort: str | None = None
    ) -> list[dict[str, Any]]:
        """A row for each member, with its parameters and the top-level values of its JSON output `file`."""
        table = result_table(self._connection, self.id, file, sort)
        table.require_whole()
        for text in notes_on(table):
            notices.announce(text)
        return table.records()

    def cancel(self) -> list[str]:
        """Returns the ids that were still live. They end within their grace."""
        return list(self._connection.post("/cancellations", {"jobs": [self.id]})["ids"])

    def update(self, *, unset: Sequence[str] = (), **options: object) -> list[str]:
        """Changes the options of what waits, or the timeout of what runs. Returns the ids that it was for."""
        from tidemill.client.reruns.changing import UPDATE, change_from_python

        return change_from_python(self._connection, UPDATE, [self], options, unset)

    def retry(self, **options: Any) -> list[str]:
        """Takes the options of `tidemill retry`, such as `current_code`. Returns the ids that were queued."""
        from tidemill.client.reruns.changing import retry_from_python

        return retry_from_python(self._connection, [self], **options)
