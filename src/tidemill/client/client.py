"""`tidemill.Client`: all that the command line can do, from Python."""

from __future__ import annotations

import logging
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, overload

from tidemill.client import housekeeping, moved_controller
from tidemill.client.connection import Connection, escape
from tidemill.client.following import look_up
from tidemill.client.job import Job
from tidemill.client.job_pages import job_rows
from tidemill.client.local_controller import starting
from tidemill.client.local_controller.stopping import ask_down
from tidemill.client.reports.costs import ask_cost
from tidemill.client.reports.offers import list_offers
from tidemill.client.submitting import DryRun, PendingSubmission
from tidemill.common import notices
from tidemill.config.home import Home
from tidemill.config.jobs.parsing import CheckedJob, parse_options
from tidemill.config.since import parse_since
from tidemill.config.units import parse_duration
from tidemill.model.errors import InputError
from tidemill.schema import views, wire
from tidemill.schema.housekeeping import Removal
from tidemill.schema.offers import OfferView

Command = Sequence[object] | str | None

_log = logging.getLogger("tidemill")


class Client:
    """Talks to the controller of `home`, starting it when needed, or to the server at `url`.

    The defaults come from TIDEMILL_HOME, TIDEMILL_URL, TIDEMILL_TOKEN and TIDEMILL_CA_FILE.
    """

    def __init__(
        self,
        home: str | os.PathLike[str] | Home | None = None,
        *,
        url: str | None = None,
        token: str | None = None,
        ca_file: str | None = None,
    ) -> None:
        if home is not None and not isinstance(home, Home):
            home = Home(home)
        self.connection = Connection(home, url=url, token=token, ca_file=ca_file)

    def __repr__(self) -> str:
        return f"<Client of {self.connection.url or self.connection.home.path}>"

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Jobs and the controller go on."""
        self.connection.close()

    @overload
    def submit(self, command: Command = None, *, dry_run: Literal[True], **options: object) -> DryRun: ...

    @overload
    def submit(
        self, command: Command = None, *, dry_run: Literal[False] = False, **options: object
    ) -> Job: ...

    def submit(self, command: Command = None, *, dry_run: bool = False, **options: object) -> Job | DryRun:
        """`command` is a list of arguments, or one shell line. The options are those of `tidemill submit`."""
        if dry_run:
            return self.dry_run(command, **options)
        return self._submit([parse_options(command, options)])[0]

    def submit_many(self, entries: Iterable[Mapping[str, object]]) -> list[Job]:
        """All or none. Each entry has `command` and options, and its `after` may name other entries."""
        return self._submit(
            [parse_options(entry.pop("command", None), entry) for entry in map(dict, entries)]
        )

    def submit_file(
        self, path: str | os.PathLike[str], *, start: str | Sequence[str] = (), use: Iterable[str | Job] = ()
    ) -> list[Job]:
        """Submits a jobs.yaml, whole or not at all. `start` and `use` are `--from` and `--use`."""
        from tidemill.client.reruns.pipelines import part_from
        from tidemill.config.jobs.jobs_file import read_jobs_file

        starts = [start] if isinstance(start, str) else start
        part = part_from(self.connection, read_jobs_file(path), starts, list(map(str, use)))
        for text in part.notes():
            notices.announce(text)
        return self._submit(part.jobs)

    def dry_run(self, command: Command = None, **options: object) -> DryRun:
        """Where the job would run, at what price, and how much would be uploaded."""
        return PendingSubmission(self.connection, [parse_options(command, options)]).dry_run()[0]

    def _submit(self, jobs: Sequence[CheckedJob]) -> list[Job]:
        if any(job.dry_run for job in jobs):
            raise InputError("A dry run makes no job. Call Client.dry_run for each entry.")
        if not jobs:
            return []
        submission = PendingSubmission(self.connection, jobs)
        submission.upload()
        for text in submission.file_notes():
            notices.announce(text)
        receipt = submission.send()
        for text in (*submission.environment_notes, *receipt.notes):
            _log.info("%s", text)
        for text in submission.variable_notes(receipt):
            notices.announce(text)
        return [Job(self.connection, job_id) for job_id in receipt.ids]

    def job(self, ref: str | int) -> Job:
        """By id, or the newest of a name."""
        return Job(self.connection, look_up(self.connection, str(ref)).id)

    def jobs(
        self,
        *,
        state: str | Collection[str] = (),
        name: str | None = None,
        user: str | None = None,
        queue: str | None = None,
        array: str | Job | None = None,
        fold: bool = False,
        limit: int | None = None,
        since: object = None,
    ) -> list[views.JobView]:
        """Oldest first. `fold` gives each array one row, `name` matches a part, `limit` keeps the newest."""
        rows = job_rows(
            self.connection,
            states=[state] if isinstance(state, str) else state,
            queue=queue,
            limit=limit,
            since=parse_since(since, "since"),
            name=name,
            user=user,
            array_id=None if array is None else self.job(str(array)).id,
            fold=fold,
        )
        return [wire.view_from_json(views.JobView, row) for row in rows]

    def cancel(self, *jobs: str | Job, state: str | Collection[str] = (), mine: bool = False) -> list[str]:
        """Returns the ids that were still live. `state` and `mine` choose among the jobs, or among all."""
        return housekeeping.cancel_jobs(
            self.connection, jobs, [state] if isinstance(state, str) else state, mine
        ).ids

    def remove(self, *jobs: str | Job, dry_run: bool = False) -> Removal:
        """Deletes ended jobs, all or none, with their logs and files."""
        preview = housekeeping.preview_removal(self.connection, jobs)
        return preview if dry_run else housekeeping.remove(self.connection, preview)

    def gc(self, older_than: object = None, *, dry_run: bool = False) -> Removal:
        """Deletes the jobs that ended longer ago than this, or by default than the config's retention."""
        age_s = None if older_than is None else parse_duration(older_than, "older_than")
        return housekeeping.collect(self.connection, age_s, dry_run=dry_run)

    def offers(self, **needs: object) -> list[OfferView]:
        """What could be rented for a job with these options, cheapest first."""
        found = list_offers(self.connection, needs)
        for text in found.notes:
            notices.announce(text)
        return found.offers

    def update(self, *jobs: str | Job, unset: Sequence[str] = (), **options: object) -> list[str]:
        """Changes the options of what waits, or the timeout of what runs. Returns the ids that it was for."""
        from tidemill.client.reruns.changing import UPDATE, change_from_python

        return change_from_python(self.connection, UPDATE, jobs, options, unset)

    def retry(self, *jobs: str | Job, **options: Any) -> list[str]:
        """Takes the options of `tidemill retry`, such as `current_code`. Returns the ids that were queued."""
        from tidemill.client.reruns.changing import retry_from_python

        return retry_from_python(self.connection, jobs, **options)

    def status(self) -> views.StatusView:
        return wire.view_from_json(views.StatusView, self.connection.get("/status", disk=True))

    def nodes(self) -> list[views.NodeView]:
        return wire.view_from_json(list[views.NodeView], self.connection.get("/nodes"))

    def drain(self, node: str) -> None:
        """Lets the jobs of a host or node finish, and gives it no new ones."""
        self.connection.post(f"/nodes/{escape(node)}/drain")

    def resume(self, node: str) -> None:
        self.connection.post(f"/nodes/{escape(node)}/resume")

    def cost(self, by: str = "job", *, since: object = None) -> views.CostView:
        return wire.view_from_json(views.CostView, ask_cost(self.connection, by, parse_since(since, "since")))

    def trace(self) -> list[views.TraceRow]:
        return wire.view_from_json(list[views.TraceRow], self.connection.get("/trace"))

    def events(self, limit: int = 100) -> list[views.EventView]:
        return wire.view_from_json(list[views.EventView], self.connection.get("/events", limit=limit))

    def register_pool(self, name: str, settings: Mapping[str, Any]) -> None:
        """Adds or replaces a pool, given by the keys of config.yaml, which jobs reach through `pool`."""
        self.connection.call("PUT", f"/pools/{escape(name)}", settings)

    def hold(self, name: str) -> views.HoldView:
        """The machines that `submit(hold=name, ...)` keeps."""
        return wire.view_from_json(views.HoldView, self.connection.get(f"/holds/{escape(name)}"))

    def revive_hold(self, name: str) -> None:
        self.connection.post(f"/holds/{escape(name)}/revive")

    def release_hold(self, name: str) -> None:
        self.connection.post(f"/holds/{escape(name)}/release")

    def down(self) -> views.DownReport:
        """Cancels all jobs, terminates every machine and stops the controller. Check `unconfirmed`."""
        if self.connection.place:
            return moved_controller.take_down(self.connection.home)
        if not self.connection.url:
            starting.start_controller(self.connection.home, self.connection.hidden_variables)
        return ask_down(self.connection)
