"""The controller's driver of the core: it commits to the store, and acts through providers and links.

If a step cannot be committed, memory is ahead of the disk. So the core is thrown away and read back, as after
a crash; the nodes still hold whatever was not committed, and say it again.
"""

from __future__ import annotations

import asyncio
import dataclasses
import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

from typing_extensions import assert_never

from tidemill import planner
from tidemill.config.home import Home
from tidemill.config.providers import capabilities_of
from tidemill.config.settings import Config
from tidemill.controller.agents.node_links import NodeLinks
from tidemill.controller.context import Context
from tidemill.controller.group_commit import GroupCommit
from tidemill.controller.home import home_disk, sites
from tidemill.controller.home.identity import HomeIdentity, mark_superseded
from tidemill.controller.metrics import Metrics
from tidemill.controller.notifier import Notifier
from tidemill.controller.provider_calls import ProviderCalls
from tidemill.controller.threads import in_thread
from tidemill.core import effects, events
from tidemill.core.driver import Driver
from tidemill.core.step import Core, Step
from tidemill.files.blobs import BlobStore
from tidemill.files.disk import is_disk_full
from tidemill.model.errors import StoreError, TidemillError, UnavailableError
from tidemill.model.jobs import LIVE_STATES
from tidemill.model.policy import Policy
from tidemill.protocol import messages
from tidemill.store.store import Store, SubmissionAttachments

log = logging.getLogger(__name__)

RECOVERY_WAIT_S = 3.0
# Each try reconnects to every node, so tries are rare while the disk stays full.
FULL_DISK_WAIT_S = 60.0
# The controller looks at the clock every few seconds, so a longer gap is a sleep or a jump.
SLEEP_GAP_S = 20.0
_CLOCK_SLIP_S = 2.0
_SEED_BITS = 256
_FOR_EVER = float("inf")


def load_core(home: Home, store: Store, policy: Policy) -> Core:
    now = time.time()
    used = {key: capabilities_of(site.provider) for key, site in sites.used_sites(home).items()}
    stored = dataclasses.replace(store.load(now), sites=used)
    try:
        seed = secrets.randbits(_SEED_BITS)
        return Core(policy, now, seed, stored=stored, is_down=home_disk.is_marked_down(home))
    except Exception as error:
        log.exception("The state could not be taken up.")
        raise StoreError(
            f"Tidemill hit a bug while reading its state ({error!r}). Please report {home.controller_log}. "
            "`tidemill down` still ends this home's machines."
        ) from error


class Stepper(Driver):
    def __init__(self, home: Home, identity: HomeIdentity, config: Config, store: Store) -> None:
        super().__init__(load_core(home, store, config.policy()))
        self.context = Context(home, identity, config, store, BlobStore(home.blobs_dir), self.core, self.post)
        self.calls = ProviderCalls(self.context)
        self.links = NodeLinks(self.context, self.calls)
        self.notifier = Notifier(self.context)
        self.metrics = Metrics()
        self.ended_counts = Counter(store.history.counts())  # only those of ended states are kept true
        self.on_fatal: Callable[[Exception], None] = lambda error: None
        self._group = GroupCommit(self.context, self._on_sync_due)
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at: float | None = None
        self._drain_due = False
        self._halted_until = 0.0  # on the monotonic clock
        self._clock = time.time()

    def post(self, event: events.Event) -> None:
        if not self._halted_until:
            self.inbox.append(event)
            if not self._drain_due:
                self._drain_due = True
                asyncio.get_running_loop().call_soon(self._drain)

    def apply(
        self, happened: Sequence[events.Event], attachments: SubmissionAttachments | None = None
    ) -> None:
        """Returns once the consequences of `happened` are durable. Otherwise raises, with nothing changed."""
        self.ensure_running()
        if any(isinstance(event, (events.Submitted, events.Retried)) for event in happened):
            self.reopen()
        started_s = time.perf_counter()
        if self._read_clock():
            self.inbox.insert(0, events.Woke())
        step = self.step(self._clock, happened, lambda step: self._commit(step, bool(happened), attachments))
        self._set_timer(step.wake_at)
        self.metrics.step_s.observe(time.perf_counter() - started_s)
        self._clock = max(self._clock, time.time())  # a long step is no sleep

    def _commit(self, step: Step, is_awaited: bool, attachments: SubmissionAttachments | None) -> None:
        if is_awaited:
            self.links.starts.forget()
        if not is_awaited and self._group.may_join(step):
            self.context.store.commit(step.changes, sync=False)
            self._group.join()
        else:
            self._end_group()
            self.context.store.commit(step.changes, attachments)

    def _end_group(self) -> None:
        for effect in self._group.sync():
            self.perform(effect)

    def sync(self) -> None:
        """Call before anything of the state leaves this process."""
        try:
            self._end_group()
        except StoreError as error:
            if not self._halted_until:
                self.recover(error)
            raise

    def _on_sync_due(self) -> None:
        with suppress(StoreError):  # as in `_drain`
            self.sync()

    def reopen(self) -> None:
        """Ends the time after `down`, in which nothing is rented."""
        if self.context.queries.is_down:
            self.apply(())  # commits the cancellations that `down` may not have recorded
            home_disk.clear_down(self.context.home)
            self.post(events.Reopened())

    def flush(self) -> None:
        """Takes in what has been posted, so that the state and the store are current."""
        if self.inbox:
            self.apply(())

    def tick(self) -> None:
        """Call every few seconds."""
        overdue_s = time.monotonic() - self._halted_until
        if overdue_s < 0 or (
            self._halted_until and overdue_s < FULL_DISK_WAIT_S and is_disk_full(self.context.home.path)
        ):
            return
        if self._halted_until or self._has_slept():
            self._drain(even_if_empty=True)
        else:
            self._read_clock()

    def halt(self) -> None:
        """For ever: no more steps, calls or links."""
        self._halted_until = _FOR_EVER
        self._drop_work()

    def ensure_running(self) -> None:
        """After a failed commit the controller tries again at its own pace, and at once for a user."""
        if self._halted_until == _FOR_EVER:
            problem = self.context.problems.get("store")
            raise StoreError(problem) if problem else UnavailableError("The controller is stopping.")
        self._halted_until = 0.0

    def _has_slept(self) -> bool:
        return not -_CLOCK_SLIP_S < time.time() - self._clock < SLEEP_GAP_S

    def _read_clock(self) -> bool:
        """Time goes back only with a Woke. Returns whether one is due."""
        slept = self._has_slept()
        self._clock = time.time() if slept else max(self._clock, time.time())
        if slept:
            log.info("The clock jumped or this machine slept; looking at the fleet again.")
        return slept

    def _drain(self, even_if_empty: bool = False) -> None:
        self._drain_due = False
        if self.inbox or even_if_empty:
            with suppress(UnavailableError):  # it is logged, `status` shows it, and a later tick tries again
                self.apply(())

    def _on_timer(self) -> None:
        self._timer = self._timer_at = None
        self._drain(even_if_empty=True)

    def _set_timer(self, at: float | None) -> None:
        if at != self._timer_at:
            if self._timer:
                self._timer.cancel()
            loop = asyncio.get_running_loop()
            self._timer = None if at is None else loop.call_later(max(0.0, at - time.time()), self._on_timer)
            self._timer_at = at

    def _drop_work(self) -> None:
        self.inbox.clear()
        self._set_timer(None)
        self._group.drop()
        self.links.close()
        for task in self.context.tasks:
            task.cancel()

    def recover(self, error: Exception) -> None:
        context, failure = self.context, error
        if isinstance(error, StoreError):
            log.error("%s", error)
        else:
            log.error("A step failed, and is undone.", exc_info=error)
            failure = StoreError(
                f"Tidemill hit a bug ({error!r}). Please report {context.home.controller_log}."
            )
        context.problems["store"] = str(failure)
        self._halted_until = time.monotonic() + RECOVERY_WAIT_S
        self._drop_work()
        try:
            self.core = context.core = load_core(context.home, context.store, context.config.policy())
            self.ended_counts = Counter(context.store.history.counts())
        except StoreError as fatal:
            self.halt()
            self.on_fatal(fatal)
        if failure is not error:
            raise failure from error

    def on_committed(self, step: Step) -> None:
        context, changes = self.context, step.changes
        if changes:
            context.problems.pop("store", None)
        anyone_waits = context.job_changes or context.log_changes
        for job in changes.jobs.values():
            if job.state not in LIVE_STATES:
                self.ended_counts[job.state.value] += 1
            if anyone_waits:
                context.job_changes.fire(job.id)
                context.log_changes.fire(job.id)
                if job.spec.array and not context.queries.is_live(job.submission.id):
                    context.job_changes.fire(job.submission.id)
        for slot in changes.attempts:
            if slot.rank == 0 and slot.ending is None:
                self.metrics.wait_s.observe(self._clock - changes.jobs[slot.job_id].queued_at)
        for note in changes.notes:
            log.info("%s %s: %s", note.kind, note.subject, note.text)

    def perform(self, effect: effects.Effect) -> None:
        """An effect that fails does not keep the step's others from being performed."""
        try:
            if not self._group.holds_back(effect):
                self._perform(effect)
        except Exception:
            log.exception("Could not perform %s.", type(effect).__name__)

    def _perform(self, effect: effects.Effect) -> None:  # noqa: C901
        calls, links, spawn = self.calls, self.links, self.context.spawn
        match effect:
            case effects.StartAttempt():
                links.start(effect)
            case effects.ReleaseAttempt():
                links.send(effect.node_id, messages.Release(effect.key, effect.keeps))
            case effects.StopAttempt():
                links.send(effect.node_id, messages.Stop(effect.key, effect.to_resume, effect.is_given_up))
            case effects.SetTimeout():
                links.send(effect.node_id, messages.NewTimeout(effect.key, effect.timeout_s))
            case effects.CheckGpus():
                links.send(effect.node_id, messages.CheckGpus(effect.number, effect.looks))
            case effects.Connect():
                links.connect(effect.node)
            case effects.Disconnect():
                links.disconnect(effect.node_id)
            case effects.Fund():
                links.fund(effect)
            case effects.FetchOffers():
                calls.fetch_offers(effect.pool)
            case effects.PlanPurchases():
                spawn(self._plan(effect))
            case effects.Launch():
                calls.launch(effect)
            case effects.ListMachines():
                spawn(calls.list_machines(effect))
            case effects.Power():
                spawn(calls.power(effect))
            case effects.ReadConsole():
                spawn(calls.read_console(effect))
            case effects.RefreshAccess():
                spawn(calls.refresh_access(effect))
            case effects.Notify():
                self.notifier.send(effect)
            case effects.StandDown():
                self._stand_down(effect)
            case _:
                assert_never(effect)

    def _stand_down(self, effect: effects.StandDown) -> None:
        self.halt()
        self.on_fatal(
            TidemillError(f"This home is a copy: {effect.reason}. Its next start gives it a new id.")
        )
        mark_superseded(self.context.home, effect.reason)

    async def _plan(self, effect: effects.PlanPurchases) -> None:
        try:
            purchases = await in_thread(
                lambda: planner.buy(effect.offer_index, effect.demands, effect.headroom, effect.forecast)
            )
        except Exception:
            log.exception("The planner failed.")
            purchases = []
        self.post(events.Planned(effect.request_id, purchases))
