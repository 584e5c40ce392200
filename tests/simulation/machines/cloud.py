"""The simulated cloud behind the provider's interface, with EC2's delays, limits and faults.

Faults are plain attributes. test_cloud_contract.py holds it to the same behaviour as the test cloud.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from tests.simulation.machines.agent import SimulatedAgent
from tests.testcloud.aws.bill import charge_usd
from tidemill.model.machines import UP, Fault
from tidemill.model.machines import MachineState as State
from tidemill.model.offers import SPOT
from tidemill.providers.base import ConsoleOutput, MachineAccess, ProviderError
from tidemill.sim.cloud import Instance, SimulatedCloud

TERMINATED_LISTED_S = 3000
LEASE_CHECK_S = 10.0
SPOT_NOTICE_S = 120.0
# EC2's buckets, as (burst, refill a second).
BUCKETS = {"launch": (5, 2), "start": (5, 2), "stop": (50, 5), "terminate": (100, 5), "machines": (100, 20)}
BY_GUEST, BY_FAULT = "powered off from inside", "internal error"


@dataclass(eq=False, kw_only=True)
class FaultyInstance(Instance):
    agent: SimulatedAgent
    boot_fault: str  # "", "dead" (never answers), "setup" (fails it) or "terminated" (while pending)
    history: list = field(default_factory=list)  # (time, Machine), as a listing would have shown it
    max_price: float = math.inf
    answers_at: float = 0.0
    cut_off: bool = False
    was_cut_off_for_long: bool = False
    power_cuts: set = field(default_factory=set)  # the boots that ended from inside, and not by the lease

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


class FaultyCloud(SimulatedCloud):
    def __init__(self, clock, prefix="i"):
        super().__init__(clock, prefix)
        self.on_notice = lambda instance: instance.agent.give_notice()
        self.on_spawn = lambda instance, start: None
        self.on_end = lambda instance, attempt: None
        self.alive = {}  # not terminated
        self.calls = Counter()
        self.over_the_bucket = 0
        self.lease_s, self.hold_results_s = 900.0, 12 * 3600.0
        self.pending_s, self.boot_s, self.shutdown_s = 5.0, (30, 60), (10, 40)
        self.answer_s = 0.0  # how long its replies take, beyond the network's latency
        self.lag_s = 0.0  # how stale a listing is
        self.sold_out = lambda offer: False
        self.zones_without_spot = set()
        self.quota_vcpus = None
        self.quota_is_named = True
        self.refusing = None  # a Fault for every call
        self.boot_fault_for = lambda order: ""
        self.memory_share = 1.0
        self._orders, self._tokens, self._max_prices = {}, {}, {}
        self._spot_prices = {}  # by type, where it is not the offer's
        self._full_at = Counter()

    def prepare(self, pool, order):
        self._orders[order.token] = order
        if order.offer.market == SPOT and getattr(pool, "max_price", None):
            self._max_prices[order.token] = pool.max_price
        return {"token": order.token}

    def launch(self, parameters):
        self._admit("launch")
        token = parameters["token"]
        order = self._orders[token]
        if token not in self._tokens:
            if self._spot_price(order.offer) > self._max_prices.get(token, math.inf):
                raise ProviderError(Fault.SOLD_OUT, "SpotMaxPriceTooLow")
            self._tokens[token] = [self.add_instance(order) for _ in range(self._grant(order.offer, order))]
        elif all(instance.state is State.TERMINATED for instance in self._tokens[token]):
            raise ProviderError(Fault.SPENT_TOKEN, "IdempotentInstanceTerminated")
        return [instance.listed for instance in self._tokens[token]]

    def machines(self, expected_ids=()):
        self._admit("machines")
        as_of = self.clock.now - self.lag_s
        return [machine for each in self.instances.values() if (machine := each.listing_at(as_of))]

    def stop(self, instance_ids):
        self._admit("stop")
        super().stop(instance_ids)

    def terminate(self, instance_ids):
        self._admit("terminate")
        super().terminate(instance_ids)

    def start(self, instance_ids):
        self._admit("start")
        instances = self._find(instance_ids)
        stopped = [instance for instance in instances if instance.state is State.STOPPED]
        if stopped:
            self._grant(stopped[0].offer, count=len(stopped))
        super().start(instance_ids)
        if refused := [instance for instance in instances if instance.state not in UP]:
            self.calls["start while stopping"] += any(each.state is State.STOPPING for each in refused)
            raise ProviderError(Fault.THROTTLED, "IncorrectInstanceState")

    def console(self, instance_id):
        return ConsoleOutput()

    def access(self, pool, instance_id):
        return MachineAccess(ssh_user="ubuntu", ssh_key=Path("key"))

    def registry_login(self, image):
        return ""

    def set_name(self, instance_id, name):
        pass

    def refresh_access(self, pools):
        pass

    def clean_up(self):
        return []

    # What only the cloud knows, or does by itself

    def bill_usd(self, *instance_ids):
        return sum(self.instances[each].bill_usd(self.clock.now) for each in instance_ids or self.instances)

    def set_spot_price(self, instance_type, hourly_usd):
        self._spot_prices[instance_type] = hourly_usd
        for instance in list(self.alive.values()):
            if self._spot_price(instance.offer) > instance.max_price:
                self.reclaim(instance, SPOT_NOTICE_S)

    def _spot_price(self, offer):
        return self._spot_prices.get(offer.instance_type, offer.hourly_usd)

    def power_off(self, instance):
        if instance.state is State.RUNNING:
            state = State.SHUTTING_DOWN if instance.offer.market == SPOT else State.STOPPING
            self.shut_down(instance, state, BY_GUEST)

    def _new_instance(self, instance_id, order):
        agent = SimulatedAgent(self.clock, int(order.offer.capacity.memory_bytes * self.memory_share))
        agent.gpus = order.offer.capacity.milligpus // 1000
        instance = self.alive[instance_id] = FaultyInstance(
            instance_id,
            order.launch_id,
            order.pool,
            order.offer,
            agent=agent,
            boot_fault=self.boot_fault_for(order),
            max_price=self._max_prices.get(order.token, math.inf),
        )
        agent.on_end = lambda attempt: self.on_end(instance, attempt)
        agent.on_spawn = lambda start: self.on_spawn(instance, start)
        return instance

    def _shutdown_s(self):
        return self.clock.random.uniform(*self.shutdown_s)

    def _finish_shutdown(self, instance, state):
        if instance.state is state:
            instance.agent.lose_power()  # its processes may run until the very end
        super()._finish_shutdown(instance, state)

    def _boot(self, instance):
        boot_s = self.clock.random.uniform(*self.boot_s)
        instance.answers_at = instance.agent.busy_until = self.clock.now + boot_s
        super()._boot(instance, State.PENDING)
        self.clock.after(min(self.pending_s, self.boot_s[0]), self._run, instance, instance.boots)

    def _run(self, instance, boots):
        if instance.state is State.PENDING and instance.boots == boots:
            if instance.boot_fault == "terminated":
                instance.reason, instance.reason_at = BY_FAULT, self.clock.now
                self._set_state(instance, State.TERMINATED)
            else:
                self._set_state(instance, State.RUNNING)
                self._watch_lease(instance, boots)

    def _watch_lease(self, instance, boots):
        agent, now = instance.agent, self.clock.now
        if instance.state is not State.RUNNING or instance.boots != boots or instance.boot_fault == "dead":
            return
        left_s = agent.renewed_until() + self.lease_s - now
        if left_s <= 0:
            self.power_off(instance)
        else:
            wait_s = min(left_s, self.lease_s) + self.clock.random.uniform(1, LEASE_CHECK_S)
            self.clock.after(wait_s, self._watch_lease, instance, boots)

    def _set_state(self, instance, state):
        if instance.state is State.RUNNING:
            instance.agent.power_offs.append(self.clock.now)
        if state is State.TERMINATED:
            del self.alive[instance.id]
        # EC2 gives whole seconds, and no time for a power-off from inside.
        instance.started_at //= 1
        instance.reason_at = None if instance.reason in ("", BY_GUEST) else instance.reason_at // 1
        super()._set_state(instance, state)
        instance.history.append((self.clock.now, instance.listed))

    def _find(self, instance_ids):
        as_of = self.clock.now - self.lag_s
        return [each for each in super()._find(instance_ids) if each.listing_at(as_of)]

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
        if self.sold_out(offer) or (offer.market == SPOT and offer.zone in self.zones_without_spot):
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
