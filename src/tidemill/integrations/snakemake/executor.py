"""The executor that Snakemake drives. It submits from the main thread, and collects in another."""

from __future__ import annotations

import asyncio
import json
import os
import re
import secrets
import shlex
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Iterable
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from snakemake.common.tbdstring import TBDString
from snakemake.resources import Resources
from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.real import RealExecutor
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor

from tidemill.client.client import Client
from tidemill.client.following import LIVE_STATES, STREAMS
from tidemill.client.job import Job
from tidemill.common.formatting import some_of
from tidemill.integrations.snakemake import needs, node_main, node_values, results, watchdog
from tidemill.integrations.snakemake.submitting import RuleSubmission
from tidemill.integrations.snakemake.undeclared_files import undeclared_paths
from tidemill.integrations.snakemake.workflow_files import WorkflowFiles, members_of, paths_of
from tidemill.integrations.snakemake.working_copy import STATE_FOLDER, WorkingCopy
from tidemill.model.errors import TidemillError

POLL_S = 0.25
SHOWN_LOG_BYTES = 16 << 10
MAX_NAME_CHARACTERS = 40
_SETTINGS = ("pool", "queue", "environment", "setup", "image")


class TidemillExecutor(RemoteExecutor):  # type: ignore[misc]
    def __post_init__(self) -> None:
        if self.workflow.remote_execution_settings.immediate_submit:
            raise WorkflowError("Snakemake must stay to pass files between jobs. Drop --immediate-submit.")
        shared = (getattr(self.executor_settings, "shared", None) or "").split(os.pathsep)
        self._files = WorkflowFiles(self.workflow, [os.path.abspath(each) for each in shared if each])
        self._client = Client()
        self._follower = Client()
        self._follower.connection = self._client.connection.follower()
        self._tag = f"smk{secrets.token_hex(4)}"  # in the name of each job of this run
        self._watchdog: watchdog.Watchdog | None = None
        self._unfinished: set[object] = set()
        self._said: set[str] = set()
        self._has_named_ignored = False

    def run_jobs(self, jobs: list[Any]) -> None:
        self._files.refresh()
        super().run_jobs(jobs)

    def run_job(self, job: Any) -> None:
        self._watchdog = self._watchdog or watchdog.Watchdog(self._tag)
        self._unfinished.add(job)
        for member in members_of(job):
            self.workflow.async_run(member.check_protected_output())
        for path in _updated_outputs(job):
            self.workflow.persistence.cleanup_backup(path)
            self.workflow.persistence.backup_output(path)
        try:
            self.report_job_submission(self._submit(job))
        except (TidemillError, OSError) as error:
            self.logger.error(f"tidemill: {job.name} was not submitted: {error}")
            self.report_job_error(SubmittedJobInfo(job))

    def _submit(self, job: Any) -> SubmittedJobInfo:
        files, connection, started_ns = self._files, self._client.connection, time.time_ns()
        inputs, outputs = files.inputs(job), files.outputs(job)
        # As before a local run, so that an old output can never pass for this job's.
        for file in (file for each in members_of(job) for file in each.products()):
            if node_main.is_plain(file) and not file.flags.get("update"):
                results.remove(Path(file), whole_folder=file.is_directory)
        program, order = f"{self.tmpdir}/run.py", f"{self.tmpdir}/{node_main.JOB_FILE}"
        shutil.copyfile(node_main.__file__, program)
        extras = [program, order, shutil.copy(node_values.__file__, self.tmpdir)]
        undeclared = undeclared_paths(members_of(job), inputs)
        copy = WorkingCopy(files, connection.home, inputs, outputs, extras, undeclared)
        Path(order).write_text(json.dumps(self._order(job, copy)))
        command = ["python", copy.relative(program)]
        if before := self.workflow.remote_execution_settings.precommand:
            command = ["bash", "-c", f"{before} && exec {shlex.join(command)}"]
        submission = RuleSubmission(
            connection, copy, command, self._options(job), project=files.start, secrets=self.envvars()
        )
        submission.upload()
        receipt = submission.send()
        self._say_once([*submission.environment_notes, *submission.variable_notes(receipt, ["--envvars"])])
        if copy.ignored and not self._has_named_ignored:
            self._has_named_ignored = True
            self.logger.info(
                f"tidemill: git ignores {some_of(sorted(copy.ignored))}. Of that, a job gets only "
                "its inputs, their indexes and the files that its rule names."
            )
        self._say_once(
            f"rule {job.name} names {os.path.relpath(folder)}/, which is too large to send whole. "
            "If it reads files there, list them under `input:`."
            for folder in copy.partial_folders
        )
        self.logger.info(f"tidemill: {job.name} is job {receipt.ids[0]}")
        self._say_once(receipt.notes)
        folders = set(paths_of(f for each in members_of(job) for f in each.output if f.is_directory))
        delivery = results.Delivery(copy.root, outputs, folders, copy.stamps, started_ns)
        return SubmittedJobInfo(job, receipt.ids[0], {"delivery": delivery})

    def _say_once(self, notes: Iterable[str]) -> None:
        for note in notes:
            if note not in self._said:
                self._said.add(note)
                self.logger.info(f"tidemill: {note}")

    def _options(self, job: Any) -> dict[str, object]:
        name = re.sub(r"[^A-Za-z0-9_]", "_", job.name)[:MAX_NAME_CHARACTERS].strip("_") or "rule"
        disks = [each.rule.resources.get("disk") for each in members_of(job)]
        states_disk = any(disk and disk.raw != Resources.DEFAULTS["full"]["disk"] for disk in disks)
        return {
            **{each: getattr(self.executor_settings, each, None) for each in _SETTINGS},
            **needs.job_options(job.threads, dict(job.resources.items()), states_disk=states_disk),
            "name": f"{name}-{self._tag}",
        }

    def _order(self, job: Any, copy: WorkingCopy) -> dict[str, object]:
        """What node_main reads."""
        return {
            "version": metadata.version("snakemake"),
            "start": copy.relative(self._files.start),
            "workdir": copy.relative(self._files.workdir),
            "shared": self._files.shared,
            "files": {
                node_main.key_of(each): node_main.files_of(each, self._files.shared)
                for each in members_of(job)
            },
            "folders": {each: copy.relative(each) for each in self._files.folders},
            "values": {node_main.key_of(each): self._digests(each) for each in members_of(job)},
            "listings": copy.listing_orders(),
            "arguments": self._arguments(job),
        }

    def _digests(self, member: Any) -> dict[str, str]:
        """Of the values that are settled here. One made from an input that is not here yet is not."""
        exempt = (getattr(self.executor_settings, "may_differ", None) or "").replace(",", " ").split()
        has_inputs = all(node_main.is_plain(file) and os.path.exists(file) for file in member.input)
        values = {
            name: value
            for name, value in node_values.values_of(member).items()
            if name not in exempt
            and not any(TBDString() in text for _, text in node_values.texts_in(value))
            and (
                has_inputs
                or not name.startswith("params.")
                or any(value is v for v in member.non_derived_params)
            )
        }
        return node_values.digests_of(values, self._files.folders, self._files.shared)

    def _arguments(self, job: Any) -> list[str]:
        """Of an option that is given twice, Snakemake takes the last."""
        workflow, start = self.workflow, self._files.start
        general = workflow.spawned_job_args_factory.general_args(self.common_settings)
        words = shlex.split(f"{general} {RealExecutor.get_job_args(self, job, cores=max(job.threads, 1))}")
        snakefile = self._files.snakefile
        snakefile = (
            os.path.relpath(snakefile, start) if os.path.exists(snakefile) else workflow.main_snakefile
        )
        words += ["--snakefile", snakefile, "--mode", "remote"]
        words += ["--set-threads", *{f"{each.rule.name}={each.threads}" for each in members_of(job)}]
        if not workflow.execution_settings.shadow_prefix:
            # Not in the job's TMPDIR, a symlink, from which the relative links of `shadow:` would miss.
            words += ["--shadow-prefix", STATE_FOLDER]
        if workflow.overwrite_workdir:
            words += ["--directory", "."]
        if workflow.overwrite_configfiles:
            paths = (os.path.join(start, path) for path in workflow.overwrite_configfiles)
            words += ["--configfiles", *(os.path.relpath(path, start) for path in paths)]
        if workflow.config_settings.config_args:
            words += ["--config", *workflow.config_settings.config_args]
        if workflow.config_settings.replace_workflow_config:
            words.append("--replace-workflow-config")
        return words

    async def check_active_jobs(self, active_jobs: list[Any]) -> AsyncIterator[Any]:
        live = watchdog.live_jobs(self._follower, self._tag) if active_jobs else set()
        for info in active_jobs:
            if info.external_jobid in live or not self.wait or not self._collect(info):
                yield info

    async def sleep(self) -> None:
        await asyncio.sleep(POLL_S)

    def _collect(self, info: Any) -> bool:
        """Whether the job has ended."""
        job = Job(self._follower.connection, info.external_jobid)
        view = job.info()
        if view.state in LIVE_STATES:
            return False
        problem = "" if view.state == "succeeded" else f"{view.state}: {view.reason}"
        try:
            self._deliver(job, info.job, info.aux["delivery"], has_succeeded=not problem)
        except (TidemillError, OSError) as error:
            problem = problem or f"ended, but its outputs were not taken: {error}"
        if problem:
            self.logger.error(f"tidemill: job {job.id} ({info.job.name}) {problem}{_logs(job, info.job)}")
            self.report_job_error(info)
        else:
            self.report_job_success(info)
        return True

    def _deliver(self, job: Job, rule_job: Any, delivery: results.Delivery, *, has_succeeded: bool) -> None:
        with tempfile.TemporaryDirectory(dir=self.tmpdir) as folder:
            staged = Path(job.fetch(folder).folder)
            delivery.place(staged, set(paths_of(rule_job.log)) & set(delivery.outputs))
            if not has_succeeded:
                if self.workflow.execution_settings.keep_incomplete:
                    delivery.place(staged, delivery.outputs)
                return
            delivery.check_inputs()
            delivery.place(staged, delivery.outputs)
            if kept := delivery.place_undeclared(staged):
                self.logger.warning(
                    f"tidemill: job {job.id} also wrote {some_of(kept)}, which changed here meanwhile and "
                    f"was kept. `tidemill fetch {job.id} --to DIR` gets the job's."
                )
        # Dated by this computer's clock, in the order in which they were made.
        for member in members_of(rule_job):
            for file in member.products(include_logfiles=False):
                if node_main.is_plain(file) and os.path.exists(file):
                    file.touch()

    def handle_job_success(self, job: Any) -> None:
        self._unfinished.discard(job)
        for path in _updated_outputs(job):
            self.workflow.persistence.cleanup_backup(path)
        for member in members_of(job):
            if all(map(os.path.exists, member.protected_output)):
                self.dag.handle_protected(member)

    def handle_job_error(self, job: Any) -> None:
        """Snakemake has just removed its outputs."""
        for path in _updated_outputs(job, must_exist=False):
            self.workflow.persistence.restore_output(path)

    def cancel_jobs(self, active_jobs: list[Any]) -> None:
        """`shutdown` follows, and finds the jobs by their names, since `active_jobs` can lack some."""

    def shutdown(self) -> None:
        guard, self._watchdog = self._watchdog, None
        self.wait = False
        if guard and self._unfinished:
            guard.trigger()
            if ids := watchdog.cancel_jobs(self._client, self._tag):
                self.logger.info(f"tidemill: cancelled job {some_of(ids)}")
        elif guard:
            guard.dismiss()
        super().shutdown()
        self._client.close()


def _updated_outputs(job: Any, *, must_exist: bool = True) -> list[Path]:
    files = [file for each in members_of(job) for file in each.output if file.flags.get("update")]
    return [Path(file) for file in files if not must_exist or os.path.exists(file)]


def _logs(job: Job, rule_job: Any) -> str:
    """The ends of what the job printed, and of its `log:` files."""
    tails = {f"its {stream}": _tail(job.iter_log(stream)) for stream in STREAMS if job.attempts}
    for path in filter(os.path.isfile, paths_of(rule_job.log)):
        with open(path, "rb") as file:
            file.seek(max(0, os.path.getsize(path) - SHOWN_LOG_BYTES))
            tails[os.path.relpath(path)] = _tail(iter(partial(file.read, SHOWN_LOG_BYTES), b""))
    return "".join(f"\n--- the end of {name} ---\n{text}" for name, text in tails.items() if text)


def _tail(chunks: Iterable[bytes]) -> str:
    tail = b""
    for chunk in chunks:
        tail = (tail + chunk)[-SHOWN_LOG_BYTES:]
    return tail.decode(errors="replace").rstrip()
