"""Reads jobs.yaml: several jobs, accepted whole or not at all."""

from __future__ import annotations

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from tidemill.config import limits
from tidemill.config.jobs.option_table import COMMAND_KEY, keys_in
from tidemill.config.jobs.parsing import CheckedJob, build_job
from tidemill.config.value_types import BadValue, Setting, ValueType, expected, record, spelling
from tidemill.inputs.names import shown
from tidemill.inputs.text import CodePage, FilePath
from tidemill.inputs.yaml_text import read_yaml
from tidemill.model.spec import MAX_ARRAY_SIZE

_ENTRY = record([COMMAND_KEY, *keys_in("jobs file").values()])


def _read_entries(entries: object) -> Sequence[Any]:
    if not isinstance(entries, list) or not entries:
        raise expected("at least one job, each beginning with '- command:'", entries or None)
    if len(entries) > limits.MAX_FILE_JOBS:
        raise BadValue(f"there are more than the limit of {limits.MAX_FILE_JOBS:,}. Use `each` or `array`.")
    return entries


_ENTRIES = {"type": "array", "items": _ENTRY.schema, "minItems": 1, "maxItems": limits.MAX_FILE_JOBS}
JOBS_FILE = record(
    [Setting("jobs", ValueType(_read_entries, _ENTRIES), "The list of jobs.", required=True)],
    spare_prefix="x-",
)


def read_jobs_file(path: FilePath) -> list[CheckedJob]:
    """In the file's order. `after` may name a later entry, or a job that was submitted before."""
    document = read_yaml(path, code_page=CodePage.WARN)
    data = {} if document.data is None else document.data
    try:
        entries = JOBS_FILE.read(data)["jobs"]
        try:
            jobs = _build_all(entries, Path(path).parent)
            _check_references(jobs)
        except BadValue as problem:
            index, *rest = problem.path
            keys = [spelling(entries[int(index)], str(option)) for option in rest[:1]]
            raise BadValue(problem.message, spelling(data, "jobs"), index, *keys, *rest[1:]) from None
    except BadValue as problem:
        raise document.error(problem.path, str(problem)) from None
    return jobs


def _build_all(entries: Sequence[Any], folder: Path) -> list[CheckedJob]:
    def build(entry: Any) -> CheckedJob:
        _ENTRY.read(entry)
        options = dict(entry)
        return build_job(options.pop(spelling(entry, "command")), options, folder)

    jobs, members = [], 0
    for index, entry in enumerate(entries):
        jobs.append(ValueType(build, _ENTRY.schema).read_at(index, entry))
        members += jobs[-1].spec.array or 1
        if members > MAX_ARRAY_SIZE:
            raise BadValue(f"the file passes the limit of {MAX_ARRAY_SIZE:,} members. Split it.", index)
    return jobs


def _check_references(jobs: Sequence[CheckedJob]) -> None:
    indexes: dict[str, list[int]] = {}
    for index, job in enumerate(jobs):
        indexes.setdefault(job.spec.name, []).append(index)
    order: TopologicalSorter[int] = TopologicalSorter()
    for index, job in enumerate(jobs):
        for name in job.spec.dependencies:
            if len(indexes.get(name, ())) > 1:
                raise BadValue(
                    f"several entries are named {shown(name)}. Rename all but one.", index, "after"
                )
            order.add(index, *indexes.get(name, ()))
    try:
        order.prepare()
    except CycleError as error:
        cycle = error.args[1]
        names = " -> ".join(jobs[index].spec.name for index in cycle[:20])
        raise BadValue(
            f"these jobs wait for each other in a cycle: {names}. Break it.", cycle[0], "after"
        ) from None
