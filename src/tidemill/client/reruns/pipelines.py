"""Running a jobs.yaml from one entry on, with earlier runs in place of the entries before it."""

from __future__ import annotations

import graphlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from tidemill.client.connection import Connection
from tidemill.client.following import LIVE_STATES, look_up
from tidemill.client.reruns.earlier_runs import differences, is_older_than
from tidemill.client.reruns.edits import Edits, edits_since
from tidemill.common.formatting import some_of, utc_time
from tidemill.config.jobs.parsing import CheckedJob
from tidemill.inputs.names import shown, suggest
from tidemill.model.errors import ConflictError, InputError, NotFoundError
from tidemill.schema import wire
from tidemill.schema.changes import EntryName, LastRuns
from tidemill.schema.views import JobView


@dataclass(frozen=True)
class PipelinePart:
    jobs: list[CheckedJob]  # in the file's order
    used: dict[str, JobView]  # by the name of the entry that each stands for
    edits: dict[str, Edits] = field(default_factory=dict)  # likewise

    def notes(self) -> Iterator[str]:
        for name, job in self.used.items():
            state = f"is still {job.state}" if job.state in LIVE_STATES else _ending(job)
            yield f"For {name}, this uses the outputs of job {job.id}, which {state}."
            edits = self.edits.get(name, Edits([], []))
            if edits.unseen:
                cure = f"If it needs them, start --from {name}."
                yield f"Job {job.id} did not see your edits to {some_of(edits.unseen)}. {cure}"
            yield from edits.replaced_notes(job.id)


def _ending(job: JobView) -> str:
    verb = "was cancelled" if job.state == "cancelled" else job.state
    return f"{verb} at {utc_time(wire.epoch_s(job.ended_at or job.submitted_at))}"


def in_running_order(jobs: Sequence[CheckedJob]) -> list[int]:
    """The entries' indexes, each after those that it comes after."""
    by_name = {job.spec.name: index for index, job in enumerate(jobs) if job.spec.name}
    order = graphlib.TopologicalSorter({index: list[int]() for index in range(len(jobs))})
    for index, job in enumerate(jobs):
        order.add(index, *(by_name[name] for name in job.spec.dependencies if name in by_name))
    return list(order.static_order())


def part_from(
    connection: Connection, jobs: Sequence[CheckedJob], starts: Sequence[str], use: Sequence[str] = ()
) -> PipelinePart:
    """The entries in `starts`, and all that come after them. `use` has the ids of earlier runs to take."""
    if not starts:
        if use:
            raise InputError("--use names an earlier run for --from. Add --from NAME, or leave it out.")
        return PipelinePart(list(jobs), {})
    chosen = _entries_from(jobs, starts)
    skipped = {job.spec.name: job for index, job in enumerate(jobs) if job.spec.name and index not in chosen}
    part = [jobs[index] for index in sorted(chosen)]
    # The dotenv files of the entries that are left out must stay out of the snapshot too.
    part[0] = replace(part[0], secret_files=tuple(path for job in jobs for path in job.secret_files))
    needed = {name: skipped[name] for job in part for name in job.spec.dependencies if name in skipped}
    used = _named_runs(connection, use, needed)
    must_succeed = {name for job in part for name in job.spec.after}
    if sought := [name for name in needed if name not in used]:
        last = _last_runs(connection, skipped, sought)
        for name in sought:
            _require_current(connection, name, skipped, last, used)
        used |= {name: last[name] for name in sought}
    for name in must_succeed & used.keys():
        if used[name].state not in (*LIVE_STATES, "succeeded"):
            raise ConflictError(
                f"Job {used[name].id}, the run of {name} that would be used, {_ending(used[name])}. "
                f"Start --from {name}, or name an earlier run with --use ID."
            )

    def pinned(names: Sequence[str]) -> tuple[str, ...]:
        return tuple(used[name].id if name in used else name for name in names)

    specs = [replace(x.spec, after=pinned(x.spec.after), after_any=pinned(x.spec.after_any)) for x in part]
    edits = {
        name: edits_since(connection, job.id, folder)
        for name, job in used.items()
        if (folder := needed[name].workdir) and not job.files_deleted
    }
    return PipelinePart([replace(job, spec=spec) for job, spec in zip(part, specs, strict=True)], used, edits)


def _entries_from(jobs: Sequence[CheckedJob], starts: Sequence[str]) -> set[int]:
    names = [job.spec.name for job in jobs if job.spec.name]
    for name in starts:
        if name not in names:
            raise InputError(f"--from: the file has no entry named {shown(name)}. {suggest(name, names)}")
        if names.count(name) > 1:
            raise InputError(f"--from: several entries are named {shown(name)}. Rename all but one.")
    reached, chosen = set(starts), set()
    for index in in_running_order(jobs):
        spec = jobs[index].spec
        if spec.name in starts or not reached.isdisjoint(spec.dependencies):
            chosen.add(index)
            reached.add(spec.name)
    return chosen


def _named_runs(
    connection: Connection, use: Sequence[str], needed: dict[str, CheckedJob]
) -> dict[str, JobView]:
    used: dict[str, JobView] = {}
    for job in (look_up(connection, ref) for ref in use):
        if job.name not in needed or job.array_id:
            entries = ", ".join(needed) or "none"
            raise InputError(f"--use: job {job.id} is not a run of an entry that is needed here ({entries}).")
        if used.setdefault(job.name, job).id != job.id:
            raise InputError(f"--use: jobs {used[job.name].id} and {job.id} are both {job.name}. Keep one.")
    return used


def _last_runs(
    connection: Connection, skipped: dict[str, CheckedJob], sought: Sequence[str]
) -> dict[str, JobView]:
    """Of these entries and of all before them, where there is one."""
    names = list(sought)
    for name in names:
        names += [each for each in skipped[name].spec.dependencies if each in skipped and each not in names]
    entries = [EntryName(name, skipped[name].spec.workdir) for name in names]
    ids = wire.view_from_json(LastRuns, connection.post("/last-runs", {"entries": entries})).ids
    return {name: look_up(connection, job_id) for name, job_id in zip(names, ids, strict=True) if job_id}


def _require_current(
    connection: Connection,
    name: str,
    skipped: dict[str, CheckedJob],
    last: dict[str, JobView],
    named: dict[str, JobView],
) -> None:
    """Its last run, and those before that, must be what the file describes, and must belong together."""
    cure = f"or name the run of {name} to take with --use ID."
    if name not in last:
        raise NotFoundError(f"You have no earlier run of {name} from its folder. Start --from {name}, {cure}")
    chain = [name]
    for entry in chain:
        job, spec = last[entry], skipped[entry].spec
        subject = f"Job {job.id}, your last run of {entry},"
        for what in differences(connection, job, skipped[entry]):
            raise ConflictError(f"{subject} had {what} than it would now. Start --from {entry}, {cure}")
        for earlier in (each for each in spec.dependencies if each in skipped):
            if (meant := named.get(earlier) or last.get(earlier)) is None:
                raise NotFoundError(
                    f"{subject} needs {earlier}, of which you have no run. Start --from {earlier}, {cure}"
                )
            if meant.id not in job.after or is_older_than(job, meant):
                which = "the last attempt of job" if meant.id in job.after else "job"
                raise ConflictError(
                    f"{subject} did not come after {which} {meant.id}, the run of {earlier} that would be "
                    f"used. Start --from {entry}, {cure}"
                )
            chain += [earlier] * (earlier not in chain and earlier not in named)
