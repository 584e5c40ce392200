"""Reads what came of the calls of jobs that have ended. Nothing else in Tidemill unpickles."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tidemill.client import blobs
from tidemill.client.connection import Connection, escape
from tidemill.client.following import look_up
from tidemill.client.job import Job
from tidemill.client.read_ahead import ReadAhead
from tidemill.common.progress import DOWNLOAD
from tidemill.executor import pickling, runner
from tidemill.files.blobs import BlobError, digest_of
from tidemill.files.manifest import FILE, Entry, Manifest
from tidemill.model.errors import InputError, TidemillError
from tidemill.schema import views, wire

LOG_TAIL_BYTES = 2000
_HEADER_WORDS = 8
_MAX_HEADER_BYTES = 1000


class JobError(TidemillError):
    """A call's job gave no value, and no exception that can be raised here."""

    def __init__(self, message: str, job: Job | None = None) -> None:
        super().__init__(message)
        self.job = job

    def __reduce__(self) -> tuple[object, ...]:
        return JobError, self.args  # a connection cannot be pickled


class RemoteTraceback(Exception):
    """The `__cause__` of a call's exception."""


class Outcome(NamedTuple):
    value: object = None
    error: BaseException | None = None
    files: Sequence[str] = ()  # the job's other outputs


class _Result(NamedTuple):
    rank: str
    python: str
    kind: str
    text: str
    pickled: io.BytesIO


def outcomes(connection: Connection, ended: Sequence[tuple[views.JobView, str]]) -> Iterator[Outcome]:
    """Of each job, given with its call's token if that is known. They must be this user's."""
    outputs = [_outputs(connection, job) for job, _ in ended]
    listings = blobs.download(connection, (each.manifest for ranks in outputs for each in ranks))
    manifests = {digest: Manifest.from_bytes(listing) for digest, listing in listings.items()}
    entries = {
        digest: entry
        for digest, manifest in manifests.items()
        if (entry := manifest.by_path.get(runner.RESULT_FILE)) and entry.kind == FILE
    }
    wanted = [[entries[each.manifest] for each in ranks if each.manifest in entries] for ranks in outputs]
    in_bucket = {each.manifest: manifests[each.manifest] for r in outputs for each in r if each.in_bucket}
    with connection.meters.measure(DOWNLOAD, "results") as meter:
        in_order = [entry for ranks in wanted for entry in ranks]
        if in_bucket:
            from tidemill.client.buckets.fetching import BucketReadAhead

            source: ReadAhead = BucketReadAhead(connection, in_order, meter, in_bucket)
        else:
            source = ReadAhead(connection, in_order, meter)
        for (job, token), ranks, results in zip(ended, outputs, wanted, strict=True):
            try:
                found = [each for entry in results if (each := _read(connection, source, entry, job, token))]
            except (BlobError, InputError, OSError) as error:
                yield _failure(connection, job, f"ended, but its result cannot be read: {error}")
                continue
            written = (entry for each in ranks for entry in manifests[each.manifest].entries)
            files = [each.path for each in written if each.kind == FILE and each.path != runner.RESULT_FILE]
            yield _outcome(connection, job, found)._replace(files=files)


def _outputs(connection: Connection, job: views.JobView) -> list[views.OutputView]:
    if job.state == "cancelled":
        return []
    found = wire.view_from_json(list[views.OutputView], connection.get(f"/jobs/{escape(job.id)}/outputs"))
    return [each for each in found if each.manifest]


def _read(
    connection: Connection, source: ReadAhead, entry: Entry, job: views.JobView, token: str
) -> _Result | None:
    """None unless the last attempt of this very call wrote it, and wrote it whole."""
    data = b"".join(source(entry.digest))
    if digest_of([data]) != entry.digest:
        raise BlobError("it is damaged")
    file = io.BytesIO(data)
    words = file.readline(_MAX_HEADER_BYTES).decode("ascii", "replace").split()
    if len(words) != _HEADER_WORDS or words[:2] != [token or words[0], job.id]:
        return None
    attempt, rank, python, kind, *sizes = words[2:]
    if attempt != str(job.attempts) and attempt != _last_attempt(connection, job, rank):
        return None
    if not all(map(str.isdigit, sizes)) or file.tell() + sum(map(int, sizes)) != len(data):
        return None
    return _Result(rank, python, kind, file.read(int(sizes[0])).decode(errors="replace"), file)


def _last_attempt(connection: Connection, job: views.JobView, rank: str) -> str:
    """A worker that is replaced has a new attempt, while the other ranks keep theirs."""
    history = look_up(connection, job.id).history
    return str(max((each.attempt for each in history if str(each.rank) == rank), default=""))


def _outcome(connection: Connection, job: views.JobView, ranks: Sequence[_Result]) -> Outcome:
    if job.state == "succeeded":
        if not ranks or (ranks[0].rank, ranks[0].kind) != ("0", runner.VALUE):
            return _failure(connection, job, "exited before its call returned, as by os._exit", with_log=True)
        result = ranks[0]
    else:
        raised = [each for each in ranks if each.kind != runner.VALUE]
        if not raised:
            ending = "was cancelled" if job.state == "cancelled" else job.state
            return _failure(connection, job, f"{ending}: {job.reason}", with_log=True)
        result = raised[0]
    if result.kind == runner.FAILED:
        return _failure(connection, job, f"failed. {result.text}")
    if result.python != runner.PYTHON:
        problem = (
            f"ran on Python {result.python}, and this is {runner.PYTHON}. Read its result with that version"
        )
        return _failure(connection, job, problem)
    try:
        return _unpickled(job, result)
    except BaseException as error:
        what = "value" if result.kind == runner.VALUE else "exception"
        problem = f"ended, but its {what} cannot be unpickled here: {error!r}.\n{result.text}"
        return _failure(connection, job, problem)


def _unpickled(job: views.JobView, result: _Result) -> Outcome:
    loaded = pickling.load(result.pickled)
    if result.kind == runner.VALUE:
        return Outcome(loaded)
    if result.kind == runner.RAISED_IN_PARTS:
        cls, args, attributes = loaded
        loaded = cls.__new__(cls, *args)
        for name, value in {"args": args, **attributes}.items():
            object.__setattr__(loaded, name, value)
    object.__setattr__(loaded, "__cause__", RemoteTraceback(f"in job {job.id}\n{result.text.rstrip()}"))
    return Outcome(error=loaded)


def _failure(connection: Connection, job: views.JobView, problem: str, *, with_log: bool = False) -> Outcome:
    message = f"Job {job.id} {problem.rstrip()}"
    message += "" if "\n" in message or message.endswith(".") else "."
    if with_log and job.attempts and (tail := _log_tail(connection, job)):
        message += f" Its stderr ends:\n{tail}"
    return Outcome(error=JobError(message, Job(connection, job.id)))


def _log_tail(connection: Connection, job: views.JobView) -> str:
    try:
        path = f"/jobs/{escape(job.id)}/logs/stderr"
        with connection.open("GET", path, query={"offset": -LOG_TAIL_BYTES}) as reply:
            return reply.read().decode(errors="replace").strip()
    except TidemillError:
        return ""
