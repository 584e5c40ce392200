"""Submits each batch of a multirun as an array, and brings back each run as it ends."""

from __future__ import annotations

import codecs
import concurrent.futures
import contextlib
import functools
import json
import logging
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
from hydra.core.config_store import ConfigStore
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, configure_log, filter_overrides, setup_globals
from hydra.errors import CompactHydraException
from hydra.experimental.callback import Callback
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from tidemill.client.client import Client
from tidemill.client.following import STREAMS
from tidemill.client.job import Job
from tidemill.client.outputs import fetch_warnings
from tidemill.client.snapshots.ignore_rules import OWN_FILE
from tidemill.client.snapshots.walk import MAX_SNAPSHOT_BYTES, list_workdir
from tidemill.common.formatting import counted, describe_bytes
from tidemill.config.jobs.input_sources import inputs_of
from tidemill.config.jobs.parsing import CheckedJob
from tidemill.executor.calls import job_template
from tidemill.executor.executor import Executor
from tidemill.executor.future import JobFuture, cancel_all
from tidemill.executor.termination import SIGNALS
from tidemill.files.layers import is_within
from tidemill.integrations.hydra import node
from tidemill.integrations.hydra.runs import Run
from tidemill.model.errors import InputError, TidemillError

# After this long with no run ending, the reason for which a job waits is shown.
QUIET_S = 5.0
LARGE_RUNS_BYTES = 100 << 20

_log = logging.getLogger("tidemill")
cloudpickle.register_pickle_by_value(node)

# Each run that has not been brought back, with its workdir.
Pending = dict[JobFuture[Any], tuple[Run, Path]]


class Multirun:
    def __init__(self, context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self._context = context
        self._task_function = task_function
        self._config = config
        self._is_first_batch = True
        self._noted: set[str] = set()  # shared with the executors, so that no batch repeats a note

    def launch(self, batch: Sequence[Sequence[str]], first_number: int) -> list[JobReturn]:
        setup_globals()
        hydra = self._config.hydra
        configure_log(hydra.hydra_logging, hydra.verbose)
        # Resolving it first also fixes ${now:...} for every run.
        Path(str(hydra.sweep.dir)).mkdir(parents=True, exist_ok=True)
        if self._is_first_batch:
            self._is_first_batch = False
            self._warn_of_callbacks()
        _log.info("Launching %s with Tidemill", counted(len(batch), "job"))
        runs = []
        for number, overrides in enumerate(batch, first_number):
            _log.info("\t#%d : %s", number, " ".join(filter_overrides(overrides)))
            runs.append(
                Run(self._context.config_loader.load_sweep_config(self._config, list(overrides)), number)
            )
        try:
            with Client() as client, _signals_as_exit():
                returns = self._run(client, runs)
        except InputError as error:  # Hydra prints this kind without a traceback
            raise CompactHydraException(f"hydra/launcher=tidemill: {error}") from None
        return [returns[run.number] for run in runs]

    def _run(self, client: Client, runs: Sequence[Run]) -> dict[int, JobReturn]:
        alike: dict[str, list[Run]] = {}
        for run in runs:
            alike.setdefault(json.dumps(run.options, sort_keys=True, default=str), []).append(run)
        pending: Pending = {}
        with contextlib.ExitStack() as stack:
            # All options are checked before anything is submitted.
            arrays = []
            for members in alike.values():
                options = {"name": members[0].default_name, **members[0].options}
                job = job_template(options)
                if job.spec.nodes > 1 or job.spec.engine:  # their ranks would overwrite each other's files
                    raise InputError("A run has one node. Leave out `nodes` and `engine`.")
                self._warn_of_earlier_runs(client, job)
                workdir = job.workdir or Path.cwd()
                arrays.append((stack.enter_context(Executor(client=client, **options)), members, workdir))
            try:
                for executor, members, workdir in arrays:
                    executor.notes_files, executor._noted = False, self._noted
                    task = functools.partial(node.do_run, self._app(workdir))
                    futures = executor.submit_array(task, [run.for_node(workdir) for run in members])
                    pending.update({each: (run, workdir) for each, run in zip(futures, members, strict=True)})
                    array = futures[0].job.id.partition(".")[0]
                    _log.info("Submitted as job %s. `tidemill logs -f %s` follows it.", array, array)
                return _collect(client, pending)
            except (KeyboardInterrupt, SystemExit):
                stack.pop_all()  # its wait for the jobs to end would outlast a second Ctrl-C
                _cancel(client, pending)
                raise

    def _app(self, workdir: Path) -> node.App:
        state = Singleton.get_state()
        # A node may lack these plug-ins, and registers again those that it has.
        for group in ("launcher", "sweeper"):
            state["instances"][ConfigStore].repo["hydra"].pop(group, None)
        cwd = Path.cwd().relative_to(workdir) if Path.cwd().is_relative_to(workdir) else "."
        return node.App(self._task_function, self._context.callbacks, state, str(workdir), str(cwd))

    def _warn_of_earlier_runs(self, client: Client, job: CheckedJob) -> None:
        """They are not left out unasked, since a run may go on from another's checkpoint."""
        marker = self._config.hydra.output_subdir
        if "runs" in self._noted or not (marker and job.workdir):
            return
        inputs = [each.path for each in inputs_of(job.spec)]
        found = list_workdir(job.workdir.resolve(), client.connection.home, replaced=inputs).found
        folders = {path.removesuffix(f"/{marker}") for path in found if path.endswith(f"/{marker}")}
        sizes = {path: status.st_size for path, status in found.items() if is_within(path, folders)}
        if (total := sum(sizes.values())) > LARGE_RUNS_BYTES:
            self._noted.add("runs")
            _log.warning(
                "Every job is sent the %s in the folders of earlier runs, and the multirun fails if its "
                "snapshot passes %s. Unless runs read them, add `/%s/` to %s. The next batch will follow it.",
                describe_bytes(total),
                describe_bytes(MAX_SNAPSHOT_BYTES),
                max(sizes, key=sizes.__getitem__).partition("/")[0],
                job.workdir / OWN_FILE,
            )

    def _warn_of_callbacks(self) -> None:
        for kind in map(type, self._context.callbacks.callbacks):
            own = {
                name for name in dir(kind) if getattr(kind, name, None) is not getattr(Callback, name, None)
            }
            if "on_multirun_end" in own and own & {"on_job_start", "on_job_end"}:
                _log.warning(
                    "Each job has its own copy of the callback %s, so on_multirun_end sees the files that "
                    "on_job_start and on_job_end write, but not what they keep in memory.",
                    kind.__name__,
                )


def _collect(client: Client, pending: Pending) -> dict[int, JobReturn]:
    returns, last_reason = {}, None
    while pending:
        ended, _ = concurrent.futures.wait(pending, QUIET_S, concurrent.futures.FIRST_COMPLETED)
        for future in [each for each in pending if each in ended]:
            run, workdir = pending[future]
            error = future.exception()
            try:
                _bring_back(client, future.job, run, workdir)
            except TidemillError as problem:  # one full disk or lost file must not cancel the other runs
                _log.error("#%d, job %s, was not brought back: %s", run.number, future.job.id, problem)
                error = error or problem
            if error is None:
                _log.info("#%d, job %s, succeeded", run.number, future.job.id)
            else:  # the sweeper raises only the first error
                _log.error(
                    "#%d, job %s, failed: %s: %s", run.number, future.job.id, type(error).__name__, error
                )
            returns[run.number] = run.returned(future.job.id, None if error else future.result(), error)
            del pending[future]
        if not ended and (job := next(iter(pending)).job.info()).reason not in (None, last_reason):
            last_reason = job.reason
            _log.info("Job %s is %s: %s", job.id, job.state, job.reason)
    return returns


def _bring_back(client: Client, job: Job, run: Run, workdir: Path) -> None:
    view = job.info()
    if not view.attempts:
        return
    if view.attempts > 1:
        _log.warning("#%d had %d attempts. `tidemill show %s` says why.", run.number, view.attempts, job.id)
    for fetched in run.fetch(client.connection, view, workdir):
        for warning in fetch_warnings(fetched):
            _log.warning("#%d, job %s: %s", run.number, job.id, warning)
    for stream in STREAMS:
        file = getattr(sys, stream)
        file.writelines(codecs.iterdecode(job.iter_log(stream), "utf-8", "replace"))
        file.flush()


def _cancel(client: Client, pending: Pending) -> None:
    """What the runs have written so far comes back, unless there is a second Ctrl-C."""
    cancel_all(pending, whole_arrays=True)
    if pending:
        _log.warning("Cancelled %s. Ctrl-C again leaves without their files.", counted(len(pending), "job"))
    for future, (run, workdir) in pending.items():
        _bring_back(client, future.job.wait(), run, workdir)


@contextlib.contextmanager
def _signals_as_exit() -> Iterator[None]:
    """These would end Hydra's own runs with the program, and so must end the jobs."""
    is_main = threading.current_thread() is threading.main_thread()
    taken = [number for number in SIGNALS if is_main and signal.getsignal(number) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
