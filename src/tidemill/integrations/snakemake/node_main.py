"""Runs Snakemake on a node, and stops it if it sees another job there than the one that was submitted.

This file is sent with each job, beside its job.json. A node has no Tidemill to import.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

JOB_FILE = "job.json"
MAX_NAMED = 5


def is_within(path: str, folders: Iterable[str]) -> bool:
    return any(f"{path}/".startswith(f"{folder.rstrip('/')}/") for folder in folders)


def is_plain(file: Any) -> bool:
    """Snakemake itself fetches the others on the node."""
    return not (file.is_storage or file.flags.get("sourcecache_entry") or file == os.devnull)


def key_of(job: Any) -> str:
    return json.dumps([job.rule.name, job.wildcards_dict], sort_keys=True, default=str)


def files_of(job: Any, shared: list[str]) -> list[str]:
    """Spelled alike on every machine."""
    files = filter(is_plain, [*job.input, *job.output])
    return sorted({str(f) if is_within(f, shared) else os.path.relpath(f) for f in files})


def _check_version(wanted: str) -> None:
    try:
        found = metadata.version("snakemake")
    except metadata.PackageNotFoundError:
        found = ""
    if found != wanted:
        sys.exit(
            f"tidemill: the workflow runs on Snakemake {wanted}, but this job's Python, {sys.executable}, "
            f"has {found or 'none'}. Add snakemake=={wanted} to its environment, setup or image."
        )


def _check_files(job: Any, order: dict[str, Any]) -> None:
    from snakemake_interface_common.exceptions import WorkflowError

    submitted, here = order["files"].get(key_of(job), []), files_of(job, order["shared"])
    if differing := sorted(set(submitted) ^ set(here)):
        raise WorkflowError(
            f"On the node, rule {job.rule.name} has other files than where it was submitted: "
            f"{', '.join(differing[:MAX_NAMED])}. Either the Snakefile looks at files that were not sent "
            "(list them with ! in .tidemillignore), or it spells out a path of your computer (make it "
            "relative, or name its folder in --tidemill-shared), or it was edited meanwhile."
        )


def main() -> None:
    order = json.loads(Path(__file__).with_name(JOB_FILE).read_text())
    _check_version(order["version"])
    from snakemake import cli, jobs, workflow

    workdir = os.path.abspath(order["workdir"])
    prepare, change_workdir = jobs.Job.prepare, workflow.Workflow.workdir

    async def checked_prepare(job: Any) -> None:
        _check_files(job, order)
        await prepare(job)

    jobs.Job.prepare = checked_prepare
    # A `workdir:` directive may be absolute, and must still lead into the working copy.
    workflow.Workflow.workdir = lambda self, _: change_workdir(self, workdir)
    os.chdir(order["start"])
    sys.path[0] = os.getcwd()  # as under `python -m snakemake`
    sys.argv = ["snakemake", *order["arguments"]]
    cli.main()


if __name__ == "__main__":
    main()
