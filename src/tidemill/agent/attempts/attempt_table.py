"""Every attempt that this node knows, from its Start to its Release."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import time
from collections import OrderedDict

from tidemill.agent.attempts.attempt import Attempt
from tidemill.agent.attempts.budget import BudgetCheck
from tidemill.agent.attempts.containers import remove_container
from tidemill.agent.attempts.disk_admission import DiskAdmission
from tidemill.agent.attempts.execution import Execution
from tidemill.agent.attempts.journal import AttemptRecord
from tidemill.agent.attempts.resource_pressure import ResourcePressure
from tidemill.agent.context import NodeContext
from tidemill.agent.debugging.kept_folders import KeptFolders
from tidemill.agent.sharing.cutoff import CUT_OFF_DETAIL
from tidemill.agent.sharing.shared_host import SharedHost
from tidemill.agent.system.peers import PeerProbes
from tidemill.agent.system.process_trees import ProcessTree, new_mark
from tidemill.agent.usage.sampler import UsageSampler
from tidemill.common.attempt_key import AttemptKey
from tidemill.common.outcome import Outcome
from tidemill.protocol.messages import Checkpointed, Ended, Funding, SpotNotice, Start
from tidemill.protocol.wire import STREAMS, Finished

TICK_S = 0.25
MAX_STARTS_REMEMBERED = 4096
# A notice gives two minutes, in which the checkpoint must also leave the node.
SPOT_GRACE_S = 45.0
SPOT_DETAIL = "its spot machine was reclaimed"
UNFUNDED_DETAIL = "the budget ran out"

_log = logging.getLogger(__name__)


def _remove_log(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


class AttemptTable:
    def __init__(self, context: NodeContext) -> None:
        self.context = context
        self.disk = DiskAdmission(context)
        self.host = SharedHost(context)
        self.records = context.journal.records
        self.attempts: dict[AttemptKey, Attempt] = {}  # those that have not ended
        self._given_up: set[AttemptKey] = set()  # among those
        self.notice: SpotNotice | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        # Against a late copy of a Start. A restored controller may rightly use an earlier connection's key.
        self._started: OrderedDict[AttemptKey, None] = OrderedDict()
        self._early_timeouts: dict[AttemptKey, float | None] = {}  # that came ahead of their Start
        self._pressure = ResourcePressure(context, self.disk)
        self._usage = UsageSampler(context)
        self._ticking: asyncio.TimerHandle | None = None
        self._ending_for_new: tuple[str, str] | None = None  # the outcome and detail of any new attempt
        self.budget = BudgetCheck(PeerProbes())
        self.kept = KeptFolders(context, self.budget, self._tasks)

    async def recover(self) -> None:
        """Ends what an earlier daemon left running, before anything is reported of it."""
        unfinished = [(key, record) for key, record in self.records.items() if not record.outcome]
        await asyncio.gather(*(self._end_leftover(key, record) for key, record in unfinished))
        await self.kept.recover()

    async def _end_leftover(self, key: AttemptKey, record: AttemptRecord) -> None:
        if record.container:
            await remove_container(self.context, record.container, self.context.base_env)
        tree = ProcessTree(self.context.spawner, record.mark)
        if await tree.end(grace_s=0.0):
            self._tasks.add(asyncio.create_task(self._report_when_dead(key, record, tree)))
        else:
            self._record_loss(key, record)

    async def _report_when_dead(self, key: AttemptKey, record: AttemptRecord, tree: ProcessTree) -> None:
        """The node serves meanwhile, and the attempt counts as running."""
        await self.context.unkillable.wait_until_dead(key, tree)
        self._tasks.discard(asyncio.current_task())
        self._record_loss(key, record)

    def _record_loss(self, key: AttemptKey, record: AttemptRecord) -> None:
        record.stdout_bytes, record.stderr_bytes = self.context.log_sizes(key)
        record.outcome, record.ended_at = Outcome.LOST, time.time()
        record.detail = "its node was restarted, or its agent was killed"
        self._finish(key, record)

    def start(self, start: Start) -> None:
        key = start.key
        if key in self.records or key in self._started:
            return
        self._remember_start(key)
        if self._ending_for_new:
            self.end_unstarted(key, *self._ending_for_new)
        elif self.context.cutoff.has_passed:
            self.end_unstarted(key, Outcome.LOST, CUT_OFF_DETAIL)
        elif self.budget.is_spent(start.user):
            self.end_unstarted(key, Outcome.UNFUNDED, UNFUNDED_DETAIL)
        else:
            record = AttemptRecord(mark=new_mark())
            self.context.record(key, record)
            self.context.cutoff.watch(record.mark, [])
            attempt = Attempt(
                Execution(start, record, self.context), self.disk, self.host, self._in_the_way_of(start)
            )
            self.attempts[key] = attempt
            if key in self._early_timeouts:
                attempt.timeout.change(self._early_timeouts.pop(key))
            self._tasks.add(asyncio.create_task(self._run(attempt)))
            self._ticking = self._ticking or asyncio.get_running_loop().call_later(TICK_S, self._tick)

    def _in_the_way_of(self, start: Start) -> list[asyncio.Event]:
        """The controller takes these for dead, and so may send their reruns, or give away their GPUs."""
        return [
            attempt.gone
            for attempt in (self.attempts[key] for key in self._given_up)
            if attempt.start.key.job_id == start.key.job_id
            or set(attempt.start.gpu_devices) & set(start.gpu_devices)
        ]

    async def _run(self, attempt: Attempt) -> None:
        key = attempt.start.key
        await attempt.run()
        del self.attempts[key]
        self._given_up.discard(key)
        self.context.cutoff.forget(attempt.execution.record.mark)
        self._tasks.discard(asyncio.current_task())
        if attempt.execution.workspace.is_kept:
            self.kept.add(attempt.execution, at_all=not self._ending_for_new)
        self._finish(key, attempt.execution.record)
        if self.context.controller:
            self.context.controller.flush()  # so that the controller works meanwhile
        attempt.tidy_up()

    def _finish(self, key: AttemptKey, record: AttemptRecord) -> None:
        self.context.record(key, record)
        self._report(key, record)

    def stop(self, key: AttemptKey, *, is_given_up: bool) -> None:
        if key in self.attempts and is_given_up:
            self._given_up.add(key)
            self.attempts[key].stop(Outcome.STOPPED, grace_s=0.0)
        elif key in self.attempts:
            self.attempts[key].stop(Outcome.STOPPED)
        else:
            self.end_unstarted(key, Outcome.STOPPED, "")

    def set_timeout(self, key: AttemptKey, timeout_s: float | None) -> None:
        if key in self.attempts:
            self.attempts[key].timeout.change(timeout_s)
        elif key not in self.records:
            self._early_timeouts[key] = timeout_s

    def end_unstarted(self, key: AttemptKey, outcome: str, detail: str) -> None:
        if key not in self.records:
            self._remember_start(key)
            self._finish(key, AttemptRecord(outcome=outcome, detail=detail, ended_at=time.time()))

    def release(self, key: AttemptKey, *, keeps: bool) -> None:
        if keeps or self.kept:
            self.kept.release(key, keeps=keeps)
        record = self.records.get(key)
        if record is None or not record.outcome or key in self.attempts:
            return
        for stream, size in zip(STREAMS, (record.stdout_bytes, record.stderr_bytes)):
            path = self.context.layout.log(key, stream)
            if size and record.small_logs:
                _remove_log(path)
            elif size:
                asyncio.get_running_loop().run_in_executor(None, _remove_log, path)
        with contextlib.suppress(OSError):
            self.context.journal.forget(key)

    def _remember_start(self, key: AttemptKey) -> None:
        self._started[key] = None
        if len(self._started) > MAX_STARTS_REMEMBERED:
            self._started.popitem(last=False)

    def fund(self, funding: Funding) -> None:
        self.budget.take(funding, self.context.settings.lease_s)

    def interrupt(self, notice_text: str) -> None:
        self.notice = SpotNotice(f"EC2 is reclaiming this machine: {notice_text}")
        self.context.tell(self.notice)
        self.end_all(Outcome.INTERRUPTED, SPOT_DETAIL, SPOT_GRACE_S)

    def end_all(self, outcome: str, detail: str, max_grace_s: float) -> None:
        """Also those that come later."""
        self._ending_for_new = outcome, detail
        self.kept.end_all()
        for attempt in self.attempts.values():
            attempt.stop(outcome, detail, min(attempt.start.grace_s, max_grace_s))

    def end_if_cut_off(self) -> None:
        """Also before each renewal: after a freeze, the controller's word may come ahead of the next tick."""
        if self.context.cutoff.has_passed:
            for attempt in self.attempts.values():
                attempt.stop_cut_off()

    async def wait_until_ended(self, timeout_s: float) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout_s)

    def _tick(self) -> None:
        self._ticking = asyncio.get_running_loop().call_later(TICK_S, self._tick) if self.attempts else None
        self.end_if_cut_off()
        for attempt in self.attempts.values():
            if attempt.outcome:
                continue
            if self.budget.is_spent(attempt.start.user):
                attempt.stop(Outcome.UNFUNDED, UNFUNDED_DETAIL)
            elif attempt.is_ready and attempt.monitor.has_expired:
                attempt.stop(Outcome.EXPIRED, f"nobody used it for {attempt.start.idle_expiry_s:g}s")
            elif attempt.is_ready:
                attempt.monitor.tick()
        self._pressure.check(self.attempts.values())
        self._usage.tick(self.attempts.values())
        self.sync()

    def sync(self) -> None:
        """An ending is synced a moment after it is sent, unless the next start does it sooner."""
        try:
            self.context.journal.sync()
        except OSError as error:
            _log.error("the journal could not be synced: %s", error)

    def _report(self, key: AttemptKey, record: AttemptRecord) -> None:
        age_s = round(max(time.time() - record.ended_at, 0.0), 3)
        ended = Ended(
            *(key, record.outcome, record.exit_code, age_s, record.detail, record.outputs),
            *(record.checkpoint, record.checkpoint_problem, record.result_problem, record.command_s),
            record.usage,
            kept_s=self.kept[key].for_s if key in self.kept else record.kept_s,
        )
        if record.usage_report:
            self.context.tell(record.usage_report)
        finished = Finished(ended, record.stdout_bytes, record.stderr_bytes)
        self.context.tell(finished, record.small_logs.encode("latin-1"))

    def report_all(self) -> None:
        """Tells a new connection all that it has missed."""
        self._started.clear()
        self._early_timeouts.clear()
        if self.notice:
            self.context.tell(self.notice)
        if self.context.settings.is_shared and self.context.gpus:
            self.host.report_soon()
        for key, record in self.records.items():
            attempt = self.attempts.get(key)
            if attempt is None:
                if record.outcome:
                    self._report(key, record)
                continue
            attempt.execution.announce_logs()
            attempt.monitor.resend_ranks_wanted()
            if record.usage_report:
                self.context.tell(record.usage_report)
            if record.checkpoint:
                self.context.tell(Checkpointed(key, record.checkpoint))

    def manifests_in_use(self) -> list[str]:
        digests = [
            digest for record in self.records.values() for digest in (record.outputs, record.checkpoint)
        ]
        for attempt in self.attempts.values():
            digests += attempt.start.manifests()
            digests += [] if attempt.is_ready else [pin.manifest for pin in attempt.start.inputs.values()]
        return list(set(digests))
