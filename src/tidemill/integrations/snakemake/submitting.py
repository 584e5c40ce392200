"""Submits one job of a workflow."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from tidemill.client.connection import Connection
from tidemill.client.environments.resolutions import OWN_PYTHON_VARIABLE
from tidemill.client.snapshots.snapshot import Snapshot
from tidemill.client.submitting import PendingSubmission
from tidemill.config.jobs.parsing import CheckedJob, parse_options
from tidemill.integrations.snakemake.working_copy import STATE_FOLDER, WorkingCopy
from tidemill.model.errors import InputError


class RuleSubmission(PendingSubmission):
    """The project's default options are those of the folder `project`."""

    def __init__(
        self,
        connection: Connection,
        copy: WorkingCopy,
        command: list[str],
        options: Mapping[str, object],
        *,
        project: str,
        secrets: Mapping[str, str],
    ) -> None:
        own = {
            "workdir": project,
            "output": [f"!{STATE_FOLDER}"],
            "input": {copy.relative(path): path for path in copy.large_inputs} or None,
        }
        self._copy = copy
        self._job = _completed(parse_options(command, {**options, **own}), copy.root, secrets)
        super().__init__(connection, [self._job])

    def _take_snapshot(self, folder: Path) -> Snapshot:
        if folder == self._job.workdir:
            return self._copy.snapshot(self._job.secret_files)
        return super()._take_snapshot(folder)


def _completed(job: CheckedJob, root: str, secrets: Mapping[str, str]) -> CheckedJob:
    spec = job.spec
    if spec.in_place or spec.output_to:
        raise InputError("A rule cannot run with `in_place` or `output_to`. Take it out of the defaults.")
    spec = replace(
        spec,
        workdir=root,
        # Whatever the pool's default, the job needs this Snakemake and what the Snakefile imports.
        environment=spec.environment or ("" if spec.image else "auto"),
        env={**spec.env, OWN_PYTHON_VARIABLE: "1"},
        local_path=os.path.dirname(sys.executable),
        secrets=tuple(dict.fromkeys([*spec.secrets, *secrets])),
    )
    return replace(job, spec=spec, workdir=Path(root), secret_values={**job.secret_values, **secrets})
