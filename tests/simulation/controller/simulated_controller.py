"""The real controller on the virtual clock. Only its providers, its links and its config are stand-ins."""

import atexit
import concurrent.futures
import dataclasses
import functools
import shutil
import tempfile
import time
from contextlib import contextmanager

from tests.simulation.controller.environment import Environment, FullDiskError, SerialExecutor
from tests.simulation.controller.links import SimulatedLink
from tests.simulation.controller.process import Killed, Process
from tests.simulation.machines.lab import LAB, SimulatedLab
from tidemill.config.home import Home
from tidemill.config.loader import config_stamp, load_config
from tidemill.config.settings import Config
from tidemill.controller.down import teardown
from tidemill.controller.down.down_progress import DownProgress
from tidemill.controller.home.local_processes import running_copies
from tidemill.controller.runtime import Controller
from tidemill.controller.stepper import RECOVERY_WAIT_S
from tidemill.controller.threads import in_thread
from tidemill.core.effects import Notify
from tidemill.core.step import Core
from tidemill.files.disk import is_disk_full
from tidemill.links import NodeLink
from tidemill.model.errors import StoreError
from tidemill.model.machines import Fault
from tidemill.providers.base import ProviderError, open_provider
from tidemill.providers.ec2.settings import EC2, Ec2Pool
from tidemill.providers.local.definition import LOCAL, LocalPool
from tidemill.providers.ssh.definition import SshPool
from tidemill.store.history import JobHistory
from tidemill.store.store import Store

SITE = "cloud"
CALL_TIMEOUT_S = 20.0
TICK_S = 1.0
_REMOTE_CALLS = ("launch", "machines", "stop", "start", "terminate", "console", "clean_up")


@dataclasses.dataclass(frozen=True)
class _Config(Config):
    """A config that is made from its policy."""

    given: object = None

    def policy(self):
        return self.given


class _Provider:
    """A cloud as the controller reaches it: over a network that fails."""

    def __init__(self, controller, cloud):
        self._controller, self._cloud = controller, cloud

    def offers(self, config, pool):
        region = getattr(pool, "region", None)
        return self._controller.offers_in(region, pool.name) if region else self._controller.offers[pool.name]

    def __getattr__(self, name):
        method = getattr(self._cloud, name)
        is_remote = name in _REMOTE_CALLS and self._cloud in self._controller.clouds.values()
        return functools.partial(self._controller.call_cloud, method) if is_remote else method


class SimulatedController:
    """Only the newest one is open: it has a home on disk, and tasks that must be unwound."""

    _newest = None

    def __init__(self, clock, clouds, host, policy, offers):
        """`clouds` are by site. Any other site is another way to the first of them."""
        SimulatedController.close_newest()
        SimulatedController._newest = self
        self.clock, self.clouds, self.host, self.offers = clock, clouds, host, offers
        self.lab = SimulatedLab(clock)
        self.lab.is_online = lambda: self.online
        self.home = Home(tempfile.mkdtemp(prefix="tidemill-simulation-"))
        self.process = self.runtime = None
        self.links = {}
        self.clock_offset_s, self.clock_was_set = 0.0, False
        self.online = True
        self.crash_rate = self.lost_reply_rate = self.failed_commit_rate = 0.0
        self.offer_faults = {}  # by region: a Fault, or how long its offers take
        self.lose_replies = 0  # of the next launches
        self.downtime_s = lambda: 1.0
        self.on_step = lambda step: None
        self.notices = []
        self.step_times_s, self.crashes, self.failed_commits = [], 0, 0
        self._step = None
        self._must_read_clock = False  # after a sleep or a jump
        self._tick_due = False
        self._reply_delay_s = 0.0
        self._edits = 0
        self._set_policy(policy)
        self.store = self._make_store()
        self.environment = Environment(
            clock,
            lambda: self.now,
            {
                Core: self._make_core,
                Store: self._open_store,
                NodeLink: lambda target, settings, blobs, logs, listener, *_, **__: SimulatedLink(
                    self, target, settings, listener
                ),
                open_provider: lambda site, owner: _Provider(self, self.cloud_at(site.key)),
                load_config: lambda home: self._config,
                config_stamp: lambda home: self._edits,
                is_disk_full: lambda *_: self.environment.disk_is_full,
                in_thread: self._in_thread,
                running_copies: lambda home, home_id: [],
                concurrent.futures.ThreadPoolExecutor: SerialExecutor,
            },
        )

    @classmethod
    def close_newest(cls):
        controller, cls._newest = cls._newest, None
        if controller:
            controller.end_process()
            controller.store.database.close()
            shutil.rmtree(controller.home.path)

    @property
    def now(self):
        return self.clock.now + self.clock_offset_s

    @property
    def stepper(self):
        return self.runtime._stepper

    @property
    def core(self):
        return self.stepper.context.core if self.runtime else None

    @property
    def is_up(self):
        return bool(self.runtime and not self.process.asleep_since)

    @property
    def takes_work(self):
        return self.is_up and not self.runtime._down

    @property
    def can_commit(self):
        """Its last commit worked."""
        return self.takes_work and not self.stepper._halted_until

    def cloud_at(self, site):
        return {LOCAL: self.host, LAB: self.lab, **self.clouds}.get(site, self.clouds[SITE])

    def instance(self, instance_id):
        places = (*self.clouds.values(), self.host, self.lab)
        return next((each.instances[instance_id] for each in places if instance_id in each.instances), None)

    # The process

    def start(self):
        if self.process is None:
            self.process = Process(self.clock, self.environment, self._skip_ticks)
            self.process.call(self._open)

    def crash(self, down_s):
        if self.process:
            self.crashes += 1
            self.end_process()
            self.clock.after(down_s, self.start)

    def end_process(self):
        process, runtime, self.process, self.runtime = self.process, self.runtime, None, None
        if process:
            for link in list(self.links):
                link.close()
            process.kill()
            if runtime:
                runtime.close()

    def may_crash(self):
        if not self.environment.process.is_dead and self.clock.chance(self.crash_rate):
            self.crash(self.downtime_s())
        if self.environment.process.is_dead:
            raise Killed

    def sleep(self, for_s):
        if self.is_up:
            self._skip_ticks()
            self._must_read_clock = True
            for link in self.links:
                link.cut()
            self.process.sleep()
            self.clock.after(for_s, self._wake, self.process)

    def jump_clock(self, by_s):
        self._skip_ticks()
        self._must_read_clock = self.clock_was_set = True
        self.clock_offset_s += by_s
        self._tick_soon()

    def check_links(self, instance=None):
        for link in self.links:
            if instance in (None, link.instance):
                link.check()

    # What a user does

    def configure(self, policy):
        self._set_policy(policy)
        self._tick()

    def apply(self, happened, extras=None):
        """Raises StoreError if the step could not be committed."""
        self.process.call(self.stepper.apply, happened, extras)
        self.clock.raise_failure()

    def ask(self, work, on_answer):
        """Runs a coroutine of the service. `on_answer` gets its task, unless the process dies first."""
        process = self.process
        task = process.create_task(work)
        task.add_done_callback(lambda _: process.is_dead or on_answer(task))
        process.run_ready()

    def down(self, on_answer):
        """As the command does it: through the controller if one runs, and otherwise by itself."""
        if self.runtime:
            self.ask(self.runtime.service.down(), on_answer)
        else:
            self.process = Process(self.clock, self.environment, lambda: None)

            async def tear_down():
                return await self._in_thread(lambda: teardown.tear_down(self.home, None, (), DownProgress()))

            self.ask(tear_down(), lambda task: (on_answer(task), self.end_process()))

    def load_store(self, other):
        other.database._connection.backup(self.store.database._connection)

    # The stand-ins

    def call_cloud(self, method, *arguments):
        if not self.online:
            raise ProviderError(Fault.UNKNOWN, "the network is down")
        self._reply_delay_s = method.__self__.answer_s
        result = method(*arguments)
        is_chosen = self.lose_replies and method.__name__ == "launch"
        if is_chosen or self.clock.chance(self.lost_reply_rate):
            self.lose_replies -= bool(is_chosen)
            self._reply_delay_s = CALL_TIMEOUT_S
            raise ProviderError(Fault.UNKNOWN, "no reply came")
        return result

    def offers_in(self, region, pool):
        fault = self.offer_faults.get(region, 0.0)
        if isinstance(fault, Fault):
            raise ProviderError(fault, "there are no prices")
        self._reply_delay_s = fault
        return [offer for offer in self.offers[pool] if offer.region == region]

    def _in_thread(self, call):
        return self.environment.process.in_thread(call, self._latency_s)

    def _latency_s(self):
        delay_s, self._reply_delay_s = self._reply_delay_s, 0.0
        return delay_s or self.clock.random.uniform(0.05, 0.3)

    def _make_core(self, *arguments, **options):
        core = Core(*arguments, **options)
        step = core.step

        def timed_step(happened, now):
            started_s = time.process_time()
            self._step = step(happened, now)
            self.step_times_s.append(time.process_time() - started_s)
            return self._step

        core.step = timed_step
        return core

    def _make_store(self):
        """In memory, and so it must outlive each process."""
        store = Store(None)
        commit, transaction = store.commit, store.database.transaction

        @contextmanager
        def failing_transaction(**options):
            with transaction(**options) as connection:
                yield connection
                if self.environment.process:
                    self._may_fail()

        def watched_commit(changes, *arguments, **options):
            commit(changes, *arguments, **options)
            if self._step and changes is self._step.changes:
                self.notices += [each for each in self._step.effects if isinstance(each, Notify)]
                self.on_step(self._step)
            self.may_crash()

        store.commit, store.database.transaction = watched_commit, failing_transaction
        store.close = lambda: None
        return store

    def _may_fail(self):
        self.may_crash()
        if self.environment.disk_is_full or self.clock.chance(self.failed_commit_rate):
            self.failed_commits += 1
            self._tick_soon(RECOVERY_WAIT_S)
            raise FullDiskError

    def _open_store(self, path):
        self.store.history = JobHistory(self.store.database)
        return self.store

    def _set_policy(self, policy):
        pools = {name: self._pool_config(pool) for name, pool in policy.pools.items()}
        leased = {
            name: dataclasses.replace(
                pool, lease_s=pools[name].policy().lease_s, hold_results_s=pools[name].policy().hold_results_s
            )
            for name, pool in policy.pools.items()
        }
        policy = dataclasses.replace(policy, pools=leased)
        self._config = _Config(pools, dict(policy.queues), policy.budget, given=policy)
        self._edits += 1

    def _pool_config(self, pool):
        cloud = self.cloud_at(pool.site)
        if pool.capabilities.is_controller_host:
            config = LocalPool(pool.name, LOCAL)
        elif pool.capabilities.has_hosts:
            config = SshPool(pool.name, LAB)
        else:
            leases = {"lease_s": cloud.lease_s, "hold_results_s": cloud.hold_results_s}
            config = Ec2Pool(pool.name, EC2, max_price=pool.max_price, **leases)
        vars(config)["site"] = dataclasses.replace(config.site, key=pool.site)
        if pool.region_sites:
            parts = vars(config)["by_region"] = {
                region: config.in_region(region) for region in pool.region_sites
            }
            for region, part in parts.items():
                vars(part)["site"] = dataclasses.replace(config.site, key=pool.region_sites[region])
        return config

    # The controller's life

    def _open(self):
        try:
            self.runtime = Controller.open(self.home)
        except StoreError:
            assert self.environment.disk_is_full or self.failed_commit_rate
            self.crash(self.downtime_s())
            return
        self._must_read_clock = False
        process = self.process
        process.create_task(self.runtime.run()).add_done_callback(
            lambda task: process.is_dead or (task.result(), self.clock.after(0, self._exit, process))
        )

    def _exit(self, process):
        if process is self.process:
            self.end_process()

    def _wake(self, process):
        process.wake()
        self._tick_soon()

    def _skip_ticks(self):
        """Does what the ticks of an uneventful time would have done."""
        if self.runtime and not self._must_read_clock:
            self.stepper._clock = self.now

    def _tick_soon(self, after_s=0.0):
        if not self._tick_due:
            self._tick_due = True
            self.clock.after(after_s + self.clock.random.uniform(0, TICK_S), self._tick_again)

    def _tick_again(self):
        self._tick_due = False
        self._tick()

    def _tick(self):
        if self.is_up:
            self.process.end_endless_wait()
        if self.is_up and self.stepper._halted_until:
            self._tick_soon(TICK_S)
        elif self.is_up:
            self._must_read_clock = False


atexit.register(SimulatedController.close_newest)
