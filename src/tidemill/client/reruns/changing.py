"""Asks for an update or a retry, with the snapshots and environments that it needs from this machine."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tidemill.client import blobs
from tidemill.client.connection import Connection, MovedError
from tidemill.client.reruns.edits import edits_since, fetched_from
from tidemill.client.shell_context import own_variables
from tidemill.client.snapshots.snapshot import Snapshot, lists_dependencies
from tidemill.client.submitting import SUBMIT_TIMEOUT_S, PendingSubmission
from tidemill.common import notices
from tidemill.config.jobs.changes import read_change
from tidemill.config.jobs.given_options import options_of
from tidemill.config.jobs.parsing import CheckedJob
from tidemill.config.jobs.variables import find_file
from tidemill.files.layers import is_within
from tidemill.files.manifest import Manifest
from tidemill.model.errors import ConflictError, InputError
from tidemill.model.jobs import split_id
from tidemill.model.spec import JobRequest
from tidemill.schema import wire
from tidemill.schema.changes import ChangePreview, ChangeReceipt, CodeWanted, NewCode

UPDATE, RETRY = "/updates", "/retries"

Upload = Callable[[PendingSubmission], None]


class Switches(NamedTuple):
    """The keys that only a retry has."""

    current_code: bool = False
    keep_checkpoint: bool | None = None
    cancelled: bool = False


NO_SWITCHES = Switches()


def change_jobs(
    connection: Connection,
    route: str,
    jobs: Sequence[object],
    options: Mapping[str, object],
    unset: Sequence[str] | str,
    upload: Upload,
    *,
    dry_run: bool = False,
    switches: Switches = NO_SWITCHES,
) -> ChangeReceipt:
    """`upload` calls the method of that name."""
    change = read_change(options, [unset] if isinstance(unset, str) else unset)
    given = {
        "options": {name: value for name, value in change.described.items() if value is not None},
        "unset": [name for name, value in change.described.items() if value is None],
    }
    # A plain retry names only its jobs, which is all that an earlier server takes.
    body: dict[str, object] = {"jobs": list(map(str, jobs))}
    body |= {key: value for key, value in given.items() if value}
    body |= {key: x for key, x in switches._asdict().items() if x not in (None, getattr(NO_SWITCHES, key))}
    notes = []
    if dry_run or change or body.get("current_code"):
        reply = connection.call("POST", f"{route}/preview", body, timeout_s=SUBMIT_TIMEOUT_S)
        preview = wire.view_from_json(ChangePreview, reply)
        if dry_run:
            return ChangeReceipt(preview.ids, preview.notes)
        if preview.code_wanted:
            pending = _PendingCode(connection, preview.code_wanted)
            upload(pending)
            if body.get("keep_checkpoint") is False:
                pending.refuse_fetched_checkpoints()
            body["code"], notes = pending.code(), pending.snapshot_notes()
    receipt = wire.view_from_json(ChangeReceipt, _send(connection, route, body))
    return replace(receipt, notes=notes + receipt.notes)


def _send(connection: Connection, route: str, body: dict[str, object]) -> object:
    """New code comes with this computer's variables, for as long as the controller is here."""
    if "code" in body and connection.is_local:
        with contextlib.suppress(MovedError):
            local = {**body, "inherited": own_variables()}
            return connection.call("POST", route, local, timeout_s=SUBMIT_TIMEOUT_S, only_here=True)
    return connection.call("POST", route, body, timeout_s=SUBMIT_TIMEOUT_S)


class _PendingCode(PendingSubmission):
    """Takes snapshots and resolves environments as a submit does. The jobs keep their inputs and secrets."""

    def __init__(self, connection: Connection, wanted: Sequence[CodeWanted]) -> None:
        self._wanted = wanted
        super().__init__(connection, [_as_job(each) for each in wanted])

    def code(self) -> list[NewCode]:
        """After `upload`."""
        made = []
        for wanted, job in zip(self._wanted, self._jobs, strict=True):
            spec = self._request(replace(job, spec=replace(job.spec, inputs=()))).spec
            plan = self._plans[id(job)]
            if not wanted.takes_snapshot and job.workdir and any(x.key for x in plan.recipes.values()):
                self._require_same_dependencies(wanted, self._snapshots[job.workdir])
            resolved = plan.complete(JobRequest(spec)).spec
            files = spec.snapshot, spec.setup_key, spec.git_commit, spec.git_dirty
            made.append(NewCode(wanted.key, *files, resolved.environment_plan, plan.archs, plan.credentials))
        return made

    def refuse_fetched_checkpoints(self) -> None:
        """After `upload`. A job that is to start afresh would go on from the copy in its snapshot."""
        for wanted in (each for each in self._wanted if each.takes_snapshot and not each.spec.in_place):
            snapshot = self._snapshots[Path(wanted.spec.workdir)]
            fetched = fetched_from(self._connection.home, split_id(wanted.job_id)[0], snapshot)
            for root in (x for x in wanted.spec.checkpoint_paths if any(is_within(y, [x]) for y in fetched)):
                raise ConflictError(
                    f"{snapshot.folder / root} came back from job {wanted.job_id}, which would reuse it. "
                    "Move it out of the folder, and try again."
                )

    def snapshot_notes(self) -> list[str]:
        notes = []
        for wanted in (each for each in self._wanted if each.takes_snapshot and not each.spec.in_place):
            snapshot = self._snapshots[Path(wanted.spec.workdir)]
            if snapshot.digest == wanted.spec.snapshot:
                notes.append(f"Nothing in {snapshot.folder} has changed since job {wanted.job_id} was sent.")
            else:
                notes.append(f"The code is now that of {snapshot.folder}.")
        new = [each.spec for each in self._wanted if each.takes_snapshot and not each.spec.in_place]
        retried = {split_id(each.job_id)[0] for each in self._wanted}
        for job_id, folder in {(x, spec.workdir): None for spec in new for x in spec.dependencies}:
            if split_id(job_id)[0] not in retried:
                notes += edits_since(self._connection, job_id, Path(folder)).replaced_notes(job_id)
        return list(dict.fromkeys(notes))

    def _upload_inputs(self) -> None:
        pass

    def _place(self, job: CheckedJob) -> dict[str, object]:
        return {}  # the preview has refused whatever this would

    def _require_same_dependencies(self, wanted: CodeWanted, snapshot: Snapshot) -> None:
        """Or else its old code would run in the environment of the new."""
        spec = wanted.spec
        former = Manifest.from_bytes(blobs.download(self._connection, [spec.snapshot])[spec.snapshot])
        named = os.path.relpath(os.path.join(spec.workdir, spec.environment), spec.workdir)
        then, now = (
            {(x.path, x.digest) for x in each.entries if lists_dependencies(x.path) or x.path == named}
            for each in (former, snapshot.manifest)
        )
        if changed := then ^ now:
            raise ConflictError(
                f"Job {wanted.job_id} needs an environment for other machines, but {min(changed)[0]} has "
                "changed since it was sent. Give the options to `tidemill retry --current-code`, "
                "after you cancel it if it still waits."
            )


def _as_job(wanted: CodeWanted) -> CheckedJob:
    spec = replace(wanted.spec, secrets=(), environment_plan="", archs=())
    workdir = Path(spec.workdir) if spec.workdir else None
    if workdir and not workdir.is_dir():
        raise InputError(
            f"Job {wanted.job_id} was submitted from {workdir}, and there is no such folder here. "
            "Run this where that folder is, or submit a new job."
        )
    if spec.secret_files is None:
        raise InputError(
            f"Job {wanted.job_id} came with too many dotenv files to keep on record, so a new snapshot "
            "could take them along. Submit its file again, with --from."
        )
    typed = options_of(spec).get("setup_key", ()) if wanted.takes_snapshot and workdir else ()
    key_files = tuple(find_file(x, (Path(spec.workdir), Path()), "setup_key").absolute() for x in typed)
    return CheckedJob(
        spec,
        workdir=None if spec.in_place else workdir,
        setup_key_files=key_files,
        secret_files=tuple(Path(path).resolve() for path in spec.secret_files),
    )


def change_from_python(
    connection: Connection,
    route: str,
    jobs: Sequence[object],
    options: Mapping[str, object],
    unset: Sequence[str] | str,
    switches: Switches = NO_SWITCHES,
) -> list[str]:
    def upload(pending: PendingSubmission) -> None:
        pending.upload()
        for text in pending.file_notes():
            notices.announce(text)

    receipt = change_jobs(connection, route, jobs, options, unset, upload, switches=switches)
    for text in receipt.notes:
        notices.announce(text)
    return receipt.ids


def retry_from_python(
    connection: Connection,
    jobs: Sequence[object],
    /,
    *,
    current_code: bool = False,
    keep_checkpoint: bool | None = None,
    cancelled: bool = False,
    unset: Sequence[str] = (),
    **options: object,
) -> list[str]:
    switches = Switches(current_code, keep_checkpoint, cancelled)
    return change_from_python(connection, RETRY, jobs, options, unset, switches)
