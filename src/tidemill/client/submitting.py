"""Completes checked jobs with what only the submitter has: files, variables and the git commit."""

from __future__ import annotations

import functools
import os
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tidemill.client import blobs
from tidemill.client.buckets.uploading import upload_to_storage
from tidemill.client.connection import Connection, MovedError
from tidemill.client.environments.planner import EnvironmentPlan, EnvironmentPlanner
from tidemill.client.local_inputs import LocalInputs
from tidemill.client.shell_context import own_umask, own_variables
from tidemill.client.snapshots.commits import Commit, commit_of
from tidemill.client.snapshots.notes import notes_for_all
from tidemill.client.snapshots.snapshot import (
    ChangedError,
    Snapshot,
    key_of_files,
    lists_dependencies,
    take_snapshot,
)
from tidemill.client.variable_notes import PASSING_FLAGS, variables_note
from tidemill.config import limits
from tidemill.config.jobs.input_sources import inputs_of
from tidemill.config.jobs.parsing import CheckedJob
from tidemill.model.errors import InputError
from tidemill.model.spec import JobRequest
from tidemill.schema import views, wire

MAX_SNAPSHOT_TRIES = 3
MAX_SEND_TRIES = 3
SUBMIT_TIMEOUT_S = 300.0


@dataclass
class DryRun(views.PlacementView):
    """Where a job would run now, and what would be sent."""

    name: str | None
    files: int
    snapshot_bytes: int
    upload_bytes: int


class PendingSubmission:
    """Jobs that are accepted together or not at all. Those of one folder share its snapshot."""

    def __init__(self, connection: Connection, jobs: Sequence[CheckedJob]) -> None:
        self._connection = connection
        self._is_local = connection.is_local
        self._jobs = jobs
        self._snapshots: dict[Path, Snapshot] = {}
        self._inputs = LocalInputs(connection.home)
        self._commit_of = functools.cache(commit_of)
        self._measured_inputs: set[str] = set()
        self._umask = own_umask()
        self._secret_files = {path for job in jobs for path in job.secret_files}
        self._secrets = {
            name: _secret(name) for job in jobs for name in job.spec.secrets if name not in job.secret_values
        }
        connection.hidden_variables.update(self._secrets)
        self._plans: dict[int, EnvironmentPlan] = {}  # by the id of the job's options
        self.environment_notes: list[str] = []  # after `upload` or `dry_run`: what each is built from

    def file_notes(self) -> list[str]:
        """After `upload` or `dry_run`. Where the jobs' files will differ from those at the prompt."""
        return notes_for_all((self._snapshots[job.workdir], job.spec) for job in self._jobs if job.workdir)

    def upload(self, on_resolving: Callable[[str], None] = lambda source: None) -> None:
        def snapshot_of(folder: Path) -> Snapshot:
            for tries_left in reversed(range(MAX_SNAPSHOT_TRIES)):
                try:
                    if folder not in self._snapshots:
                        self._snapshots[folder] = self._upload(folder)
                except ChangedError:
                    if not tries_left:
                        raise
            return self._snapshots[folder]

        self._upload_inputs()
        planner = EnvironmentPlanner(self._connection, snapshot_of, on_resolving)
        self._plans = {id(job): planner.plan(job) for job in self._jobs}
        self.environment_notes = planner.notes
        planner.bundles.send(self._connection)

    def _upload_inputs(self) -> None:
        jobs = [job for job in self._jobs if job.spec.inputs]
        for job in jobs:
            self._inputs.read(job)
        if uploads := self._inputs.missing(self._connection):
            if sum(upload.size_bytes for upload in uploads) > blobs.BATCH_BYTES:
                self._place(max(jobs, key=self._inputs.most_bytes))
            self._send_files(uploads, "inputs")

    def _take_snapshot(self, folder: Path) -> Snapshot:
        paths = [{each.path for each in inputs_of(job.spec)} for job in self._jobs if job.workdir == folder]
        inputs = set.intersection(*paths or [set()])
        return take_snapshot(folder, self._connection.home, self._secret_files, inputs)

    def _upload(self, folder: Path) -> Snapshot:
        snapshot = self._take_snapshot(folder)
        uploads = snapshot.missing(self._connection)
        # A refusal should come before a long upload, not after it.
        if sum(upload.size_bytes for upload in uploads) > blobs.BATCH_BYTES:
            self._place(next((job for job in self._jobs if job.workdir == folder), self._jobs[0]))
        self._send_files(uploads, "snapshot")
        return snapshot

    def _send_files(self, uploads: list[blobs.OutgoingBlob], what: str) -> None:
        specs = [job.spec for job in self._jobs]
        blobs.upload(self._connection, upload_to_storage(self._connection, specs, uploads, what), what)

    def send(self) -> views.Receipt:
        """After `upload`. Returns once the jobs are durable."""
        key = os.urandom(16).hex()  # the jobs may have been accepted just before a move
        for _ in range(MAX_SEND_TRIES - 1):
            try:
                return self._send(key)
            except wire.NotUploadedError:  # `rm` has deleted files that the home had when it was asked
                self._snapshots.clear()
            except MovedError:  # this computer's variables, PATH and Python must not follow it
                self._is_local = False
            self.upload()
        return self._send(key)

    def _send(self, key: str) -> views.Receipt:
        body: dict[str, object] = {
            "requests": [wire.request_to_json(self._request(job)) for job in self._jobs]
        }
        if self._is_local:
            body["inherited"] = own_variables()
        reply = self._connection.call(
            "POST",
            "/submissions",
            body,
            timeout_s=SUBMIT_TIMEOUT_S,
            idempotency_key=key,
            only_here=self._is_local,
        )
        return wire.view_from_json(views.Receipt, reply)

    def variable_notes(self, receipt: views.Receipt, flags: Iterable[str] = PASSING_FLAGS) -> list[str]:
        """Of a file's many jobs, the first for each folder stands for the rest."""
        firsts = {job.workdir: job for job in reversed(self._jobs)}
        notes = []
        for folder, job in () if receipt.inherits else firsts.items():
            entries = self._snapshots[folder].manifest.entries if folder else ()
            paths = (entry.path for entry in entries if entry.digest)
            notes.append(variables_note(job.spec, folder, paths, flags))
        return [note for note in dict.fromkeys(notes) if note]

    def dry_run(self) -> list[DryRun]:
        """Sends no file and submits nothing."""
        planner = EnvironmentPlanner(self._connection, self._unsent_snapshot, lambda source: None)
        results = []
        for job in self._jobs:
            upload_bytes = (self._measure(job.workdir) if job.workdir else 0) + self._measure_inputs(job)
            self._plans[id(job)] = planner.plan(job)
            entries = self._snapshots[job.workdir].manifest.entries if job.workdir else ()
            facts = {
                "name": job.spec.name or None,
                "files": sum(bool(entry.digest) for entry in entries),
                "snapshot_bytes": sum(entry.size for entry in entries),
                "upload_bytes": upload_bytes,
            }
            results.append(wire.view_from_json(DryRun, {**self._place(job), **facts}))
        self.environment_notes = planner.notes
        return results

    def _unsent_snapshot(self, folder: Path) -> Snapshot:
        return self._snapshots.get(folder) or self._take_snapshot(folder)

    def _measure(self, folder: Path) -> int:
        """The bytes of files to upload, beyond those of earlier entries."""
        if folder in self._snapshots:
            return 0
        snapshot = self._snapshots[folder] = self._take_snapshot(folder)
        return sum(
            blob.size_bytes for blob in snapshot.missing(self._connection) if blob.digest != snapshot.digest
        )

    def _measure_inputs(self, job: CheckedJob) -> int:
        """Likewise."""
        if not job.spec.inputs:
            return 0
        self._inputs.read(job)
        lacking = self._inputs.missing(self._connection)
        new = [blob for blob in lacking if blob.digest not in self._measured_inputs]
        self._measured_inputs.update(blob.digest for blob in new)
        manifests = set(self._inputs.manifests(job).values())
        return sum(blob.size_bytes for blob in new if blob.digest not in manifests)

    def _place(self, job: CheckedJob) -> dict[str, object]:
        """The controller knows neither the snapshot nor the other entries yet, so they are left out."""
        request, others = self._request(job), {other.spec.name for other in self._jobs if other is not job}
        spec = replace(
            request.spec,
            snapshot="",
            after=tuple(name for name in job.spec.after if name not in others),
            after_any=tuple(name for name in job.spec.after_any if name not in others),
        )
        request = replace(
            request, spec=spec, local_inputs={}, unsent_input_bytes=self._inputs.most_bytes(job)
        )
        return dict(self._connection.post("/placements", wire.request_to_json(request)))

    def _request(self, job: CheckedJob) -> JobRequest:
        snapshot = self._snapshots.get(job.workdir) if job.workdir else None
        commit = self._commit_of(Path(job.spec.workdir)) if job.spec.workdir else Commit()
        is_recorded = len(self._secret_files) * len(self._jobs) <= limits.MAX_SECRET_FILES
        spec = replace(
            job.spec,
            secret_files=tuple(sorted(map(str, self._secret_files))) if is_recorded else None,
            git_commit=commit.hash,
            git_dirty=commit.is_dirty,
            umask=self._umask,
            snapshot=snapshot.digest if snapshot else job.spec.snapshot,
            setup_key=self._setup_key(job, snapshot) if job.spec.setup else "",
            local_path=_absolute_path(job.spec.local_path) if self._is_local else "",
        )
        secrets = ChainMap(dict(job.secret_values), self._secrets)
        secret_values = {name: secrets[name] for name in spec.secrets}
        request = JobRequest(spec, job.rows, secret_values, self._inputs.manifests(job))
        return self._plans.get(id(job), EnvironmentPlan()).complete(request)

    def _setup_key(self, job: CheckedJob, snapshot: Snapshot | None) -> str:
        if job.setup_key_files:
            return key_of_files(job.setup_key_files)
        if job.spec.in_place:
            folder = Path(job.spec.workdir)
            return key_of_files(
                sorted(path for path in folder.iterdir() if lists_dependencies(path.name) and path.is_file())
            )
        return snapshot.setup_key if snapshot else job.spec.setup_key


def _secret(name: str) -> str:
    if name not in os.environ:
        raise InputError(f"The secret {name} is not set here. Export it before you submit.")
    return os.environ[name]


def _absolute_path(first: str) -> str:
    """A job runs in another folder, where an entry such as .venv/bin would lead nowhere."""
    entries = [*filter(None, [first]), *os.environ.get("PATH", os.defpath).split(os.pathsep)]
    return os.pathsep.join(os.path.abspath(e) if e[:1] != "/" and e not in ("", ".") else e for e in entries)
