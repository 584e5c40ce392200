"""Runs Snakemake on a node, and stops it if it sees another job there than the one that was submitted.

This file is sent with each job, beside its job.json and node_values.py. A node has no Tidemill to import.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable, Iterator
from importlib import import_module, metadata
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


def _differences(job: Any, order: dict[str, Any], digests: dict[str, str]) -> Iterator[str]:
    submitted, here = order["files"].get(key_of(job), []), files_of(job, order["shared"])
    if files := sorted(set(submitted) ^ set(here)):
        yield (
            f"On the node, rule {job.rule.name} has other files than where it was submitted: "
            f"{', '.join(files[:MAX_NAMED])}. Either the Snakefile looks at files that were not sent "
            "(list them with ! in .tidemillignore), or it spells out a path of your computer (make it "
            "relative, or name its folder in --tidemill-shared), or it was edited meanwhile."
        )
    values = order["values"].get(key_of(job), {})
    if names := sorted(name for name, digest in values.items() if digests.get(name) != digest):
        yield (
            f"On the node, rule {job.rule.name} has other values than where it was submitted: "
            f"{', '.join(names)}. Either the Snakefile reads a variable that was not sent (name it in "
            "--envvars), or it looks at files that were not (list them with ! in .tidemillignore). If they "
            f"are meant to differ, as a time is, add `--tidemill-may-differ {','.join(names)}`."
        )


class _Entries:
    """What os.scandir returns."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> _Entries:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def close(self) -> None:
        pass


def list_folders_in_order(orders: dict[str, list[str]]) -> None:
    """Each file system has its own, so `glob_wildcards` would order the samples anew on each node."""
    ranks = {os.path.abspath(path): {n: i for i, n in enumerate(names)} for path, names in orders.items()}
    listdir, scandir = os.listdir, os.scandir

    def ranks_in(path: Any) -> dict[str, int]:
        return ranks.get(os.path.abspath(path), {}) if isinstance(path, str | os.PathLike) else {}

    def ordered_listdir(path: Any = ".") -> list[Any]:
        rank = ranks_in(path)
        return sorted(listdir(path), key=lambda name: rank.get(name, len(rank)))

    def ordered_scandir(path: Any = ".") -> Any:
        if not (rank := ranks_in(path)):
            return scandir(path)
        return _Entries(sorted(scandir(path), key=lambda entry: rank.get(entry.name, len(rank))))

    os.listdir, os.scandir = ordered_listdir, ordered_scandir


def main() -> None:
    order = json.loads(Path(__file__).with_name(JOB_FILE).read_text())
    _check_version(order["version"])
    from snakemake import cli, jobs, workflow
    from snakemake_interface_common.exceptions import WorkflowError

    node_values = import_module("node_values")
    folders = [*order["folders"], *map(os.path.abspath, order["folders"].values())]
    list_folders_in_order(order["listings"])
    workdir = os.path.abspath(order["workdir"])
    prepare, change_workdir = jobs.Job.prepare, workflow.Workflow.workdir

    async def checked_prepare(job: Any) -> None:
        digests = node_values.digests_of(node_values.values_of(job), folders, order["shared"])
        if differences := list(_differences(job, order, digests)):
            raise WorkflowError("\n".join(differences))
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
