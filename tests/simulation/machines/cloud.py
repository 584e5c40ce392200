"""A region of EC2 on the virtual clock, behind the provider's interface. Faults are plain attributes.

test_cloud_contract.py holds it to the same behaviour as the test cloud.
"""

import itertools
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from tests.simulation.machines.agent import SimulatedAgent
from tests.testcloud.aws.bill import charge_usd
from tidemill.model.machines import Fault, Machine
from tidemill.model.machines import MachineState as State
from tidemill.model.offers import SPOT, Offer
from tidemill.providers.base import Access, Console, ProviderError

TERMINATED_LISTED_S = 3000
LEASE_CHECK_S = 10.0
# EC2's buckets, as (burst, refill a second).
BUCKETS = {"launch": (5, 2), "start": (5, 2), "stop": (50, 5), "terminate": (100, 5), "machines": (100, 20)}
BY_USER = "Client.UserInitiatedShutdown"
BY_GUEST = "Client.InstanceInitiatedShutdown"
BY_SPOT = "Server.SpotInstanceTermination"
BY_FAULT = "Server.InternalError"
UP = (State.PENDING, State.RUNNING)


@dataclass(eq=False)
class Instance:
    id: str
    launch_id: str
    pool: str
    offer: Offer
    agent: SimulatedAgent
    flaw: str  # "", "dead" (never answers), "setup" (fails it) or "stillborn"
    history: list = field(default_factory=list)  # (time, Machine), as a listing would have shown it
    state: State = State.PENDING
    boots: int = 0
    started_at: float = 0.0
    answers_at: float = 0.0
    reason: str = ""  # why it last left `running`
    reason_at: float | None = None
    cut_off: bool = False
    was_troubled: bool = False
    power_cuts: set = field(default_factory=set)  # the boots that ended from inside, and not by the lease

    @property
    def address(self):
        return f"{self.id}/{self.boots}" if self.state in UP else ""

    def listing_at(self, when):
        for at, view in reversed(self.history):
            if at <= when:
                return None if view.state is State.TERMINATED and when - at >= TERMINATED_LISTED_S else view
        return None

    def running_s(self, since, until):
        ends = [*(at for at, _ in self.history[1:]), until]
        runs = zip(self.history, ends, strict=True)
        return sum(
            max(0.0, min(end, until) - max(at, since))
            for (at, view), end in runs
            if view.state is State.RUNNING
        )

    def bill_usd(self, until):
        changes = [(at, view.state.value) for at, view in self.history if at <= until]
        offer = self.offer
        rates = offer.hourly_usd, offer.address_hourly_usd, offer.disk_hourly_usd
        return charge_usd(changes, until, *rates) if changes else 0.0


class SimulatedCloud:
    def __init__(self, clock, prefix="i"):
        self.clock, self._prefix = clock, prefix
        self.on_spawn = lambda instance, start: None
        self.on_end = lambda instance, attempt: None
        self.instances = {}
        self.alive = {}  # not terminated
        self.calls = Counter()
        self.over_the_bucket = 0
        self.on_change = lambda instance: None
        self.lease_s, self.hold_results_s = 900.0, 12 * 3600.0
        self.pending_s, self.boot_s, self.shutdown_s = 5.0, (30, 60), (10, 40)
        self.answer_s = 0.0  # how long its replies take, beyond the network's latency
        self.lag_s = 0.0  # how stale a listing is
        self.sold_out = lambda offer: False
        self.quota_vcpus = None
        self.quota_is_named = True
        self.refusing = None  # a Fault for every call
        self.flaw_for = lambda order: ""
        self.memory_share = 1.0
        self._orders, self._tokens = {}, {}
        self._full_at = Counter()
        self._numbers = itertools.count(1)

    def prepare(self, pool, order):
        self._orders[order.token] = order
        return {"token": order.token}

    def launch(self, parameters):
        self._admit("launch")
        token = parameters["token"]
        order = self._orders[token]
        if token not in self._tokens:
            self._tokens[token] = [self.plant(order) for _ in range(self._grant(order.offer, order))]
        elif all(instance.state is State.TERMINATED for instance in self._tokens[token]):
            raise ProviderError(Fault.SPENT_TOKEN, "IdempotentInstanceTerminated")
        return [instance.history[-1][1] for instance in self._tokens[token]]

    def machines(self, expected_ids=()):
        self._admit("machines")
        as_of = self.clock.now - self.lag_s
        return [machine for each in self.instances.values() if (machine := each.listing_at(as_of))]

    def stop(self, instance_ids):
        self._admit("stop")
        for instance in self._visible(instance_ids):
            if instance.offer.market != SPOT and instance.state is State.RUNNING:
                self.shut_down(instance, State.STOPPING, BY_USER)

    def terminate(self, instance_ids):
        self._admit("terminate")
        for instance in self._visible(instance_ids):
            self.shut_down(instance, State.SHUTTING_DOWN, BY_USER)

    def start(self, instance_ids):
        self._admit("start")
        instances = self._visible(instance_ids)
        stopped = [instance for instance in instances if instance.state is State.STOPPED]
        if stopped:
            self._grant(stopped[0].offer, count=len(stopped))
        for instance in stopped:
            self._boot(instance)
        if refused := [instance for instance in instances if instance.state not in UP]:
            self.calls["start while stopping"] += any(each.state is State.STOPPING for each in refused)
            raise ProviderError(Fault.THROTTLED, "IncorrectInstanceState")

    def console(self, instance_id):
        return Console()

    def access(self, pool, instance_id):
        return Access(ssh_user="ubuntu", ssh_key=Path("key"))

    def set_name(self, instance_id, name):
        pass

    def refresh_access(self, pools):
        pass

    def clean_up(self):
        return []

    # What only the cloud knows, or does by itself

    def bill_usd(self, *instance_ids):
        return sum(self.instances[each].bill_usd(self.clock.now) for each in instance_ids or self.instances)

    def plant(self, order):
        agent = SimulatedAgent(self.clock, int(order.offer.capacity.memory_bytes * self.memory_share))
        agent.gpus = order.offer.capacity.milligpus // 1000
        instance_id = f"{self._prefix}-{next(self._numbers)}"
        instance = Instance(
            instance_id, order.launch_id, order.pool, order.offer, agent, self.flaw_for(order)
        )
        agent.on_end = lambda attempt: self.on_end(instance, attempt)
        agent.on_spawn = lambda start: self.on_spawn(instance, start)
        self.instances[instance.id] = self.alive[instance.id] = instance
        self._boot(instance)
        return instance

    def reclaim(self, instance, notice_s):
        if instance.state in UP:
            if notice_s:
                instance.agent.give_notice()
            self.clock.after(notice_s, self.shut_down, instance, State.SHUTTING_DOWN, BY_SPOT)

    def power_off(self, instance):
        if instance.state is State.RUNNING:
            state = State.SHUTTING_DOWN if instance.offer.market == SPOT else State.STOPPING
            self.shut_down(instance, state, BY_GUEST)

    def shut_down(self, instance, state, reason):
        if instance.state in (State.SHUTTING_DOWN, State.TERMINATED):
            return
        if instance.state is State.RUNNING:
            instance.agent.power_offs.append(self.clock.now)
        is_untimed = reason == BY_GUEST
        instance.reason, instance.reason_at = reason, None if is_untimed else self.clock.now // 1
        self._change(instance, state)
        self.clock.after(self.clock.random.uniform(*self.shutdown_s), self._finish, instance, state)

    def _finish(self, instance, leaving):
        if instance.state is leaving:
            instance.agent.lose_power()  # its processes may run until the very end
            if leaving is State.SHUTTING_DOWN:
                del self.alive[instance.id]
            self._change(instance, State.STOPPED if leaving is State.STOPPING else State.TERMINATED)

    def _boot(self, instance):
        instance.boots += 1
        instance.started_at = self.clock.now // 1
        instance.reason, instance.reason_at = "", None
        instance.answers_at = instance.agent.busy_until = self.clock.now + self.clock.random.uniform(
            *self.boot_s
        )
        self._change(instance, State.PENDING)
        self.clock.after(min(self.pending_s, self.boot_s[0]), self._run, instance, instance.boots)

    def _run(self, instance, boots):
        if instance.state is State.PENDING and instance.boots == boots:
            if instance.flaw == "stillborn":
                instance.reason, instance.reason_at = BY_FAULT, self.clock.now // 1
                del self.alive[instance.id]
                self._change(instance, State.TERMINATED)
            else:
                self._change(instance, State.RUNNING)
                self._watch_lease(instance, boots)

    def _watch_lease(self, instance, boots):
        agent, now = instance.agent, self.clock.now
        if instance.state is not State.RUNNING or instance.boots != boots or instance.flaw == "dead":
            return
        left_s = agent.renewed_until() + self.lease_s - now
        if left_s <= 0:
            self.power_off(instance)
        else:
            wait_s = min(left_s, self.lease_s) + self.clock.random.uniform(1, LEASE_CHECK_S)
            self.clock.after(wait_s, self._watch_lease, instance, boots)

    def _change(self, instance, state):
        instance.state = state
        address = instance.address if state is State.RUNNING else ""
        place = (instance.launch_id, address, f"private/{instance.id}", instance.offer.instance_type)
        why = (instance.reason, instance.reason == BY_SPOT, instance.reason_at, instance.started_at)
        instance.history.append((self.clock.now, Machine(instance.id, state, *place, *why)))
        self.on_change(instance)

    def _visible(self, instance_ids):
        found = (self.instances.get(instance_id) for instance_id in instance_ids)
        return [each for each in found if each and each.listing_at(self.clock.now - self.lag_s)]

    def _admit(self, action):
        self.calls[action] += 1
        if self.refusing:
            raise ProviderError(self.refusing, f"every call fails as {self.refusing.value}")
        burst, per_s = BUCKETS[action]
        if self._full_at[action] - (burst - 1) / per_s > self.clock.now:
            self.over_the_bucket += 1
            raise ProviderError(Fault.THROTTLED, "RequestLimitExceeded")
        self._full_at[action] = max(self._full_at[action], self.clock.now) + 1 / per_s

    def _grant(self, offer, order=None, count=1):
        least, most = (order.min_count, order.count) if order else (count, count)
        if self.sold_out(offer):
            raise ProviderError(Fault.SOLD_OUT, f"InsufficientInstanceCapacity for {offer.instance_type}")
        if self.quota_vcpus is not None:
            rivals = (each.offer for each in self.alive.values() if each.state in UP)
            kind = (offer.market, offer.quota_group)
            used = sum(each.capacity.millicpus for each in rivals if (each.market, each.quota_group) == kind)
            most = min(most, (self.quota_vcpus * 1000 - used) // offer.capacity.millicpus)
        if most < least:
            raise ProviderError(
                Fault.QUOTA, "VcpuLimitExceeded", self.quota_vcpus if self.quota_is_named else None
            )
        return most
