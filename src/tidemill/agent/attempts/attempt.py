"""One rank of one attempt, from its start to the record of how it ended."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import signal
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from tidemill.agent.attempts.containers import ENGINE_FAILED_EXIT_CODE
from tidemill.agent.attempts.disk_admission import DiskAdmission, DiskFullError
from tidemill.agent.attempts.execution import Execution
from tidemill.agent.attempts.monitor import AttemptMonitor
from tidemill.agent.attempts.timeout import Timeout
from tidemill.agent.attempts.unkillable import describe_unkillable
from tidemill.agent.context import CannotStartError
from tidemill.agent.inputs.errors import InputFailedError
from tidemill.agent.sharing.cutoff import CUT_OFF_DETAIL, CutOffError
from tidemill.agent.sharing.death_signals import DeathSignals
from tidemill.agent.sharing.shared_host import SharedHost, TakenError
from tidemill.agent.storage import outputs
from tidemill.agent.usage.meter import UsageMeter
from tidemill.common.filesystem import remove_tree
from tidemill.common.outcome import Outcome
from tidemill.files.disk import is_disk_full_error
from tidemill.protocol.wire import INLINE_LOG_BYTES

# What is brought back of a job that filled the disk.
OUT_OF_DISK_OUTPUT_BYTES = 16 << 20
# A machine that shuts down signals the jobs and the agent alike; the agent needs a moment to hear of it.
SHUTDOWN_SIGNAL_WAIT_S = 0.25
STDERR_SEARCHED_BYTES = 4096
# What git and GitPython print outside a repository. It only earns a failure a hint.
_NO_REPOSITORY = (b"not a git repository", b"InvalidGitRepositoryError")
# The failures that are the job's own. One that filled the disk must give the room back.
_WORTH_KEEPING = (
    Outcome.EXITED,
    Outcome.TIMED_OUT,
    Outcome.GPU_IDLE,
    Outcome.OUT_OF_MEMORY,
    Outcome.SETUP_FAILED,
)
_CUT_SHORT = (Outcome.STOPPED, Outcome.INTERRUPTED)

_log = logging.getLogger(__name__)


class Attempt:
    def __init__(
        self, execution: Execution, disk: DiskAdmission, host: SharedHost, after: Sequence[asyncio.Event]
    ) -> None:
        """It begins once the events in `after` are set."""
        self.start = execution.start
        self.execution = execution
        self.monitor = AttemptMonitor(execution)
        self.usage: UsageMeter | None = None  # while its command's processes live
        self.timeout = Timeout(self.start.timeout_s, lambda detail: self.stop(Outcome.TIMED_OUT, detail))
        self.outcome = ""  # the first cause of its end counts
        self.is_ready = False  # for sessions
        self.settled = asyncio.Event()  # set once it is ready, or ending
        self.ending = asyncio.Event()
        self.gone = asyncio.Event()  # set once its processes are dead
        self._after = after
        self._context, self._disk, self._host = execution.context, disk, host
        self._exit_code: int | None = None
        self._notes: list[str] = []
        self._is_node_full = False  # it ran out of disk, and others are to blame
        self._give_back: Callable[[], None] | None = None
        self._cancellable: asyncio.Task[object] | None = None
        self._oom_kills_before = self._context.oom_kills()
        self._death_signals = DeathSignals()
        if self._context.settings.is_shared:
            execution.tree.on_new_group = self._death_signals.add

    def stop(self, outcome: str, detail: str = "", grace_s: float | None = None) -> None:
        """Once it is ending, this can only shorten the grace."""
        child = self.execution.child
        if (
            outcome == Outcome.STOPPED
            and self.start.resumable
            and self.is_ready
            and child
            and child.exited.is_set()
        ):
            return  # it has ended by itself
        if grace_s is not None:
            self.execution.tree.shorten_grace(grace_s)
        if not self.outcome:
            self._set_outcome(outcome, detail)
            if self._cancellable and self._cancellable is not asyncio.current_task():
                self._cancellable.cancel()

    def stop_cut_off(self) -> None:
        grace_s = min(self.start.grace_s, self._context.cutoff.grace_left_s)
        self.stop(Outcome.LOST, CUT_OFF_DETAIL, grace_s)

    def _set_outcome(self, outcome: str, detail: str = "") -> None:
        if not self.outcome:
            self.outcome = outcome
            self._notes.append(detail)
            self.settled.set()
            self.ending.set()

    async def run(self) -> None:
        """Returns when its processes are dead and its results are on disk; the record then has its ending."""
        self._cancellable = asyncio.current_task()
        try:
            if not self.outcome:
                await self._execute()
        except asyncio.CancelledError:
            self._set_outcome(Outcome.LOST, "its agent was stopped")
        except CutOffError:
            self.stop_cut_off()
        except TakenError as error:
            self._set_outcome(Outcome.TAKEN, str(error))
        except (DiskFullError, InputFailedError) as error:
            self._set_outcome(error.outcome, str(error))
        except Exception as error:
            self._fail("it could not be started", error)
        self._cancellable = None
        try:
            try:
                await self._end_processes()
            finally:
                self._finish_usage()
                self._death_signals.close()
                self.gone.set()
                if self.execution.console:
                    await self.execution.console.close()
                await self._release_inputs()
            await self._keep_results()
        except Exception as error:
            self._fail("its results could not be kept", error)
        self._disk.leave(self.start.key)
        self._host.release(self.start.key)
        if not self.execution.workspace.is_kept:
            self.execution.release_builds()
        self._fill_record()

    def tidy_up(self) -> None:
        """After `run`. Its ending need not wait for this."""
        if self._give_back:
            self._give_back()

    def _fail(self, what: str, error: Exception) -> None:
        if not isinstance(error, (OSError, ValueError, CannotStartError)):
            _log.error("%s: %s", self.start.key, what, exc_info=error)
        outcome = Outcome.OUT_OF_DISK if is_disk_full_error(error) else Outcome.ERROR
        self._mark_failed(outcome, f"{what}: {error!s:.500}")

    def _mark_failed(self, outcome: str, detail: str) -> None:
        """It is no success, but an earlier cause of failure stands."""
        self.execution.record.result_problem = detail
        if self._has_succeeded:
            self.outcome = ""
        if self.outcome:
            self._notes.append(detail)
        self._set_outcome(outcome, detail)

    @property
    def _has_succeeded(self) -> bool:
        return self.outcome == Outcome.EXITED and self._exit_code == 0

    async def _execute(self) -> None:
        start, execution = self.start, self.execution
        if execution.console:
            execution.console.watch(self.monitor.touch, partial(self.stop, Outcome.EXPIRED))
            if start.idle_expiry_s is not None:
                execution.console.watch_work(execution.tree, start.idle_expiry_s)
        for event in self._after:
            await event.wait()
        await self._host.take(start, execution.tree)
        if execution.inputs:
            await execution.inputs.fetch(self._disk.inputs, execution.stderr.say)
        await self._disk.admit(start, execution.workspace)
        await execution.prepare()
        if start.checkpoint or start.checkpoint_paths:
            await asyncio.to_thread(self.monitor.checkpoints.note_given)
        if execution.needs_build:
            self._exit_code = await self._within_timeout(execution.run_setup, "its setup")
            if self._exit_code:
                detail = f"{execution.setup_failure}; the output is in the job's log"
                self._set_outcome(Outcome.SETUP_FAILED, detail)
                return
        self._exit_code = None
        if execution.inputs:
            await execution.inputs.place(for_setup=False)
        await self._host.confirm(start)
        self.usage = UsageMeter(execution)
        self.is_ready = True
        self.monitor.note_start()
        self.settled.set()
        began_at = time.monotonic()
        try:
            self._exit_code = await self._within_timeout(
                execution.run_command if start.argv else self._hold, "it", start.timeout_used_s
            )
        finally:
            if start.resumable:
                execution.record.command_s = time.monotonic() - began_at
        if execution.container and (
            cause := await execution.container.why_cut_short(self._exit_code, execution.stderr)
        ):
            self._set_outcome(Outcome.LOST, cause)
        elif start.resumable or self._exit_code in (128 + signal.SIGTERM, 128 + signal.SIGHUP):
            await asyncio.sleep(SHUTDOWN_SIGNAL_WAIT_S)
        self._cancellable = None
        self._set_outcome(Outcome.EXITED, execution.spawn_failure)

    async def _hold(self) -> int:
        self._context.journal.sync()
        self.execution.watch_logs()
        await self.ending.wait()
        return 0

    async def _within_timeout(
        self, work: Callable[[], Awaitable[int]], subject: str, used_s: float = 0.0
    ) -> int:
        with self.timeout.running(subject, used_s):
            return await work()

    async def _end_processes(self) -> None:
        execution = self.execution
        has_exited = self.outcome == Outcome.EXITED
        await self.monitor.note_ending()
        execution.tree.before_kill = self.monitor.note_kill
        if has_exited:
            execution.tree.before_terminate = self.monitor.note_open_files  # of what it left running
        else:
            await self.monitor.note_open_files()
        survivors = await execution.end_processes(self.start.grace_s, may_linger=has_exited)
        if survivors:
            execution.stderr.say(describe_unkillable(survivors, owns_machine=self._context.owns_machine))
            await self._context.unkillable.wait_until_dead(self.start.key, execution.tree)
        self._finish_usage()
        if execution.console and not await execution.console.close(is_patient=has_exited) and has_exited:
            self._mark_failed(
                Outcome.ERROR, "some of its output fitted in no log, and did not reach its user"
            )
        execution.record.ended_at = time.time()
        if self._exit_code is None and execution.child:
            self._exit_code = execution.child.exit_code or None
        note_to = execution.stderr if execution.console else None  # its stdout is the user's data
        self._notes += [execution.stdout.drain(note_to), execution.stderr.drain(note_to)]
        if self._exit_code and self.outcome in (Outcome.EXITED, Outcome.SETUP_FAILED):
            await self._explain_failure(self._exit_code)
        if self.start.keep_on_failure_s and self.outcome in _WORTH_KEEPING and not self._has_succeeded:
            execution.workspace.is_kept = True
        if self.outcome == Outcome.OUT_OF_DISK:
            self._is_node_full = await self._disk.are_others_to_blame(self.start)
            await asyncio.to_thread(remove_tree, execution.workspace.scratch)
        await self.monitor.copy_last_checkpoint(
            died_of_signal=has_exited or (self._exit_code or 0) > 128,  # only leftovers were signalled, if so
            ran_short=self.outcome in (Outcome.OUT_OF_MEMORY, Outcome.OUT_OF_DISK),
        )

    def _finish_usage(self) -> None:
        usage, self.usage = self.usage, None
        if usage:
            usage.finish()

    async def _release_inputs(self) -> None:
        inputs = self.execution.inputs
        if inputs and (changed := await inputs.release(keeps=self.execution.workspace.is_kept)):
            detail = f"its input {changed[0]} was changed while it ran, by it or by another job"
            self._mark_failed(Outcome.ERROR, detail)

    async def _explain_failure(self, exit_code: int) -> None:
        execution = self.execution
        has_oom_killed = self._context.oom_kills(max_age_s=0) > self._oom_kills_before
        last_output = execution.stderr.tail(STDERR_SEARCHED_BYTES)
        says_disk_full = b"No space left on device" in last_output
        is_disk_short = self._context.is_short_of_disk()
        if has_oom_killed and exit_code == 128 + signal.SIGKILL:
            self.outcome = Outcome.OUT_OF_MEMORY
            self._notes.append("the kernel killed it, as memory ran out; ask for more with --memory")
        elif self._disk.explains_failure(self.start.key, says_disk_full=says_disk_full) or (
            is_disk_short and await self.monitor.disk_excess_bytes() > 0
        ):
            self.outcome = Outcome.OUT_OF_DISK
            self._notes.append(f"it exited with code {exit_code} when the node's disk was full")
        elif says_disk_full:
            self._notes.append("its last output says that a disk was full")
        elif execution.child and (returncode := execution.child.returncode or 0) < 0:
            with contextlib.suppress(ValueError):
                self._notes.append(f"it was killed by {signal.Signals(-returncode).name}")
        elif execution.container and exit_code == ENGINE_FAILED_EXIT_CODE:
            last_line = execution.stderr.tail(500).decode(errors="replace").strip().rpartition("\n")[2]
            self._notes.append(f"its container may not have started: {last_line}")
        elif not self.start.in_place and any(words in last_output for words in _NO_REPOSITORY):
            self._notes.append("a job's copy has no .git; use $TIDEMILL_GIT_COMMIT, or run it --in-place")

    async def _keep_results(self) -> None:
        workspace, storage = self.execution.workspace, self._context.storage
        self.monitor.keep_files_outside()
        checkpoint = self.monitor.checkpoints.outputs(has_succeeded=self._has_succeeded)
        is_untouched = not checkpoint.roots and workspace.is_plainly_untouched()
        collected = outputs.Collected()
        try:
            if workspace.is_filled and not is_untouched:
                limit_bytes = self._context.settings.max_output_bytes
                if self.outcome == Outcome.OUT_OF_DISK:
                    storage.drop_spare_space()
                    limit_bytes = min(limit_bytes, OUT_OF_DISK_OUTPUT_BYTES)
                with storage.adding():
                    arguments = workspace, storage, self.start.outputs, limit_bytes, checkpoint
                    collected = await asyncio.to_thread(outputs.collect, *arguments)
        finally:
            if self.outcome == Outcome.OUT_OF_DISK:
                await asyncio.to_thread(workspace.remove)  # before the next job needs the room
            elif not workspace.is_kept:
                self._give_back = partial(
                    self._context.workspaces.give_back, workspace, is_plainly_untouched=is_untouched
                )
        self.execution.record.outputs = collected.manifest
        if collected.cut:
            self._mark_failed(Outcome.ERROR, collected.cut)
        if collected.unselected and self.start.resumable and self.outcome in _CUT_SHORT:
            self.execution.stderr.say(
                f"--output leaves out files such as {collected.unselected!r:.200}, so no later attempt will "
                "find them; name with --checkpoint any that the job needs in order to go on"
            )
        if self.execution.stdout.size + self.execution.stderr.size > INLINE_LOG_BYTES:
            self.execution.announce_logs()
            for log in (self.execution.stdout, self.execution.stderr):
                await asyncio.to_thread(log.sync)

    def _fill_record(self) -> None:
        record, logs = self.execution.record, (self.execution.stdout, self.execution.stderr)
        self._notes += [log.drain() for log in logs]
        record.stdout_bytes, record.stderr_bytes = (log.size for log in logs)
        if 0 < record.stdout_bytes + record.stderr_bytes <= INLINE_LOG_BYTES:
            record.small_logs = b"".join(log.tail(INLINE_LOG_BYTES) for log in logs).decode("latin-1")
        for log in logs:
            log.close()
        record.outcome, record.exit_code = self.outcome, self._exit_code
        record.ended_at = record.ended_at or time.time()
        record.detail = "; ".join(filter(None, [*self._notes, self.monitor.checkpoint_problem]))
        if self.start.resumable and self.is_ready and self.outcome == Outcome.STOPPED:
            record.checkpoint_problem = self.monitor.why_not_saved(self._exit_code)
        if self._is_node_full:
            record.outcome, record.detail = Outcome.NODE_FULL, ""
