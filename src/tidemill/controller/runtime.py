"""Opens a home, runs its periodic checks, and stops."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time

from tidemill.common.timeouts import is_set_within, within
from tidemill.config.home import Home
from tidemill.config.loader import config_stamp, load_config
from tidemill.controller.config_watch import ConfigWatch
from tidemill.controller.down.down_progress import DownProgress
from tidemill.controller.down.teardown import Teardown
from tidemill.controller.home import home_disk, pruning
from tidemill.controller.home.checkpoint_pruning import CheckpointPruning
from tidemill.controller.home.lock import HomeLock
from tidemill.controller.home.ownership import own_identity
from tidemill.controller.rented.machine_watch import MachineWatch
from tidemill.controller.service import Service
from tidemill.controller.stepper import Stepper
from tidemill.controller.threads import in_thread
from tidemill.core import events
from tidemill.model.errors import StoreError, UnavailableError
from tidemill.providers.base import Owner
from tidemill.schema.views import DownReport
from tidemill.store.store import Store

log = logging.getLogger(__name__)

TICK_S = 1.0
FIRST_PRUNE_S = 30.0
IDLE_AT_START_S = 15.0  # --until-idle waits this long for a first job
IDLE_AFTER_WORK_S = 3.0
COLLECT_AT_DOWN_S = 15.0  # for cancelled jobs to end, and their logs and outputs to come back
LAUNCHES_AT_DOWN_S = 120.0
_DOWN_POLL_S = 0.5


class Controller:
    def __init__(self, lock: HomeLock, stepper: Stepper, watch: ConfigWatch) -> None:
        self._lock, self._stepper, self._watch = lock, stepper, watch
        self._context = stepper.context
        self._stopping = asyncio.Event()
        self._down: asyncio.Task[DownReport] | None = None
        self._down_began = asyncio.Event()
        self._fatal: Exception | None = None
        self._reopens = False
        self._store_inode = self._find_store()
        stepper.on_fatal = self._fail
        self.metrics, self.sync = stepper.metrics, stepper.sync
        self.machine_watch = MachineWatch(stepper)
        self.down_progress = DownProgress()
        self.service = Service(stepper, watch, self.down, self.machine_watch)

    @classmethod
    def open(cls, home: Home) -> Controller:
        with contextlib.ExitStack() as undo:
            lock = HomeLock(home.ensure())
            lock.acquire()
            undo.callback(lock.release)
            home_disk.release_reserve_if_full(home)
            stamp, config = config_stamp(home), load_config(home)
            store = Store(home.store_file)
            undo.callback(store.close)
            stepper = Stepper(home, own_identity(home, store), config, store)
            undo.pop_all()
        return cls(lock, stepper, ConfigWatch(stepper, stamp))

    async def run(self, *, until_idle: bool = False) -> DownReport | None:
        """Returns the report of its own `down`, if it ran until it was idle."""
        try:
            with contextlib.suppress(UnavailableError):
                self.machine_watch.bill()  # first, so that nothing is bought with money that has gone
                self._stepper.apply(())
                if self._reopens:
                    self._stepper.reopen()
            went_idle = await self._run_checks(until_idle)
            report = await self.down() if went_idle or self._down else None
            await self._stepper.notifier.flush()
        finally:
            self._stepper.halt()
        if self._fatal:
            raise self._fatal
        return report if went_idle else None

    def reopen(self) -> None:
        """For a controller that was started on purpose: it keeps min_nodes, even after a `down`."""
        self._reopens = True

    def stop(self) -> None:
        """Jobs and machines go on."""
        self._stopping.set()

    def close(self) -> None:
        self._context.store.close()
        self._lock.release()

    async def down(self) -> DownReport:
        """Goes on to its end even if whoever asked goes away."""
        if self._down is None:
            self._down = asyncio.get_running_loop().create_task(self._go_down())
            self._down.add_done_callback(lambda _: self.stop())
            self._down_began.set()
        return await asyncio.shield(self._down)

    async def await_down(self, timeout_s: float) -> DownReport | None:
        """The report of a `down` that somebody else asks for, if it ends in that time."""

        async def report() -> DownReport:
            await self._down_began.wait()
            return await self.down()

        try:
            return await within(report(), timeout_s)
        except asyncio.TimeoutError:
            return None

    async def _run_checks(self, until_idle: bool) -> bool:
        """Returns whether it ended for lack of work."""
        context, stepper = self._context, self._stepper
        prune_at = time.monotonic() + min(FIRST_PRUNE_S, context.config.retention_s)
        idle_at, ended = time.monotonic() + IDLE_AT_START_S, stepper.ended_counts.total()
        checkpoints = CheckpointPruning(context)
        home_disk.watch(context)
        while not self._stopping.is_set():
            await is_set_within(self._stopping, TICK_S)
            if self._down:
                continue
            # What is written to a store that rsync or the like has replaced would be lost.
            if not self._lock.is_in_place() or self._find_store() != self._store_inode:
                log.warning("The home was deleted, moved or replaced. Exiting; idle nodes power off.")
                break
            stepper.tick()
            if self.machine_watch.tick():
                log.info("There is nothing to do. Exiting, so that this machine can stop.")
                stepper.halt()
                break
            self._watch.check()
            home_disk.watch(context)
            checkpoints.tick()
            if time.monotonic() >= prune_at:
                prune_at = time.monotonic() + min(
                    pruning.PRUNE_EVERY_S, max(FIRST_PRUNE_S, context.config.retention_s)
                )
                context.spawn(pruning.prune(context))
            if (
                context.queries.jobs
                or context.queries.kept(time.time())
                or ended != stepper.ended_counts.total()
            ):
                idle_at, ended = time.monotonic() + IDLE_AFTER_WORK_S, stepper.ended_counts.total()
            elif until_idle and time.monotonic() >= idle_at:
                return True
        return False

    def _find_store(self) -> int | None:
        try:
            return self._context.home.store_file.stat().st_ino
        except OSError:
            return None

    async def _go_down(self) -> DownReport:
        context, stepper = self._context, self._stepper
        cancelled_jobs = len(context.queries.jobs)
        home_disk.mark_down(context.home)
        self.down_progress.step = "waiting for the cancelled jobs to end, and for launches under way"
        with contextlib.suppress(UnavailableError):  # a full disk must not keep the machines alive
            stepper.apply([events.DownAsked()])
            await self._let_work_end()
            stepper.flush()
        await stepper.notifier.flush()
        stepper.halt()
        config = context.config
        teardown = Teardown(context.home, config.pools.values(), self.down_progress, config.profile_for_s3)
        with contextlib.suppress(StoreError):
            teardown.expect(context.core, context.store)
        owner = Owner(context.identity.home_id, context.home.path)
        await in_thread(lambda: teardown.sweep(owner, stepper.calls.used_sites))
        is_recorded = teardown.record(context.core, context.store)
        context.job_changes.fire_all()
        context.log_changes.fire_all()
        return teardown.report(cancelled_jobs, is_recorded=is_recorded)

    async def _let_work_end(self) -> None:
        deadline = time.monotonic() + COLLECT_AT_DOWN_S
        context = self._context
        for node_id in list(context.queries.nodes):
            while node_id in context.queries.nodes and time.monotonic() < deadline:
                status = context.queries.node_status(node_id)
                if not (status.is_connected and status.job_ids):
                    break
                await context.job_changes.wait(status.job_ids[0], _DOWN_POLL_S)
        if self._stepper.calls.launches:
            await asyncio.wait(self._stepper.calls.launches, timeout=LAUNCHES_AT_DOWN_S)

    def _fail(self, error: Exception) -> None:
        self._fatal = error
        self.stop()
