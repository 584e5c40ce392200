"""A lab's own hosts. Nobody can power one off or see that it is dead, and other people use their GPUs."""

import math
from dataclasses import dataclass, field

from tests.simulation.machines.agent import SimulatedAgent
from tests.simulation.machines.cloud import FaultyCloud
from tidemill.model.logins import HostTarget, SshLogin
from tidemill.model.machines import Fault, MachineState
from tidemill.model.offers import ON_DEMAND, Offer
from tidemill.model.resources import GIB, MILLI, Resources
from tidemill.protocol import silence, wire
from tidemill.protocol.messages import BusyGpu, CheckGpus, GpuReport, Hello
from tidemill.providers.base import MachineAccess, ProviderError

LAB = "ssh"
# Cpus, GiB and GPUs.
SIZES = {"dgx": (16, 32, 2), "box": (12, 16, 2), "old": (4, 16, 0)}
GPU_POLL_S = 5.0


@dataclass
class Host:
    is_cut_off: bool = False
    boots_until: float = 0.0
    strangers: dict = field(default_factory=dict)  # since when one has had each GPU


def host_offers(names=SIZES):
    def offer(name, cpus, gib, gpus):
        capacity = Resources(cpus * MILLI, gib * GIB, gpus * MILLI, 0, "T4" * bool(gpus))
        return Offer(name, ON_DEMAND, capacity, 0.0, host=name)

    return [offer(name, *SIZES[name]) for name in names]


class HostAgent(SimulatedAgent):
    """A job that is cut off lives for as long as the real agent's watchdog could let it."""

    def __init__(self, plain, host):
        super().__init__(plain.clock, plain.memory_bytes, plain.on_spawn)
        self.gpus, self.on_end = plain.gpus, plain.on_end
        self._host = host
        self._ends_at = math.inf  # while it is renewed, only as of the last renewal
        self._is_renewed = self._is_dead = False

    def connect(self, tell, settings=None):
        if self._is_dead:
            self.lose_power()

        def stamped(message):
            if isinstance(message, Hello):
                message = Hello(**vars(message) | {"lost_after_s": lost_after_s, "stamp_s": self.clock.now})
            tell(message)

        lost_after_s = settings.lost_after_s
        self._stop_renewing()
        self._move_to(min(self._ends_at, self._end_counted_from(self.clock.now, lost_after_s)))
        super().connect(stamped, settings)
        self.report_gpus()

    def disconnect(self):
        self._stop_renewing()
        super().disconnect()

    def receive(self, message):
        if isinstance(message, wire.Renew):
            if self.clock.now >= self._ends_at:
                self._end_all()
            self._is_renewed, self._ends_at = True, math.inf
        elif isinstance(message, CheckGpus):
            self.report_gpus(message.number)
        else:
            super().receive(message)

    def end(self, key, outcome, exit_code):
        super().end(key, *(("lost", None) if self._is_dead else (outcome, exit_code)))

    def lose_power(self):
        self._is_renewed, self._is_dead, self._ends_at = False, False, math.inf
        super().lose_power()

    def die(self):
        """Its jobs live on until the next agent starts, unless a watchdog is there."""
        self.disconnect()
        self._is_dead = True
        if self._ends_at < math.inf:
            self._end_all()

    def report_gpus(self, number=0):
        if self.tell and (self.gpus or number):
            busy = [BusyGpu(index, str(index), "another process uses it") for index in self._host.strangers]
            self.tell(GpuReport(busy, number))

    def _refusal(self, start):
        if self._host.strangers.keys() & set(start.gpu_devices):
            self.report_gpus()
            return "taken"
        return super()._refusal(start)

    def _stop_renewing(self):
        if self._is_renewed:
            self._is_renewed = False
            self._move_to(self._end_counted_from(self.clock.now, self.settings.lost_after_s))

    def _end_counted_from(self, at, lost_after_s):
        return math.inf if lost_after_s is None else at + silence.ends_after_s(lost_after_s)

    def _move_to(self, ends_at):
        self._ends_at = ends_at
        if ends_at < math.inf:
            wait_s = max(ends_at + silence.GRACE_S + silence.WATCHDOG_DELAY_S - self.clock.now, 0.0)
            self.clock.after(wait_s, lambda: self._ends_at == ends_at and self._end_all())

    def _end_all(self):
        for key in self.running:
            self.end(key, "lost", None)


class SimulatedLab(FaultyCloud):
    """Launching and listing ask no host, and so never fail. Terminating needs the host to answer."""

    def __init__(self, clock):
        super().__init__(clock, prefix="ssh")
        self.pending_s, self.boot_s = 0, (0.5, 2)
        self.hosts = {name: Host() for name in SIZES}
        self.is_online = lambda: True

    def terminate(self, instance_ids):
        found = [self.alive[each] for each in instance_ids if each in self.alive]
        silent = [each for each in found if not self._answers(each.offer.host)]
        for instance in found:
            if instance not in silent:
                instance.agent.lose_power()
                self._set_state(instance, MachineState.SHUTTING_DOWN)
                self._set_state(instance, MachineState.TERMINATED)
        if silent:
            raise ProviderError(Fault.UNKNOWN, f"{silent[0].offer.host} does not answer")

    def access(self, pool, instance_id):
        return MachineAccess(host=HostTarget(SshLogin(instance_id), instance_id))

    def put_back(self, instances):
        """The list of nodes is part of a backup. A link to one that was removed since starts a new agent."""
        for instance in instances:
            if instance.id not in self.alive:
                self.alive[instance.id] = instance
                instance.agent.attempts.clear()
                instance.cut_off = self.hosts[instance.offer.host].is_cut_off
                self._set_state(instance, MachineState.RUNNING)

    # What happens to a host

    def instances_on(self, name):
        return [each for each in self.alive.values() if each.offer.host == name]

    def cut_off(self, name, is_cut_off=True):
        self.hosts[name].is_cut_off = is_cut_off
        for instance in self.instances_on(name):
            instance.cut_off = is_cut_off

    def reboot(self, name, for_s):
        self.hosts[name].boots_until = self.clock.now + for_s
        for instance in self.instances_on(name):
            instance.answers_at = self.clock.now + for_s
            instance.agent.lose_power()

    def take_gpu(self, name, index):
        self.hosts[name].strangers.setdefault(index, self.clock.now)

    def leave_gpu(self, name, index):
        self.hosts[name].strangers.pop(index, None)
        for instance in self.instances_on(name):
            self.clock.after(GPU_POLL_S, instance.agent.report_gpus)

    def _answers(self, name):
        host = self.hosts[name]
        return self.is_online() and not host.is_cut_off and self.clock.now >= host.boots_until

    def _new_instance(self, instance_id, order):
        instance = super()._new_instance(instance_id, order)
        instance.agent = HostAgent(instance.agent, self.hosts[order.offer.host])
        return instance

    def _boot(self, instance):
        super()._boot(instance)
        host = self.hosts[instance.offer.host]
        instance.cut_off, instance.answers_at = host.is_cut_off, max(instance.answers_at, host.boots_until)

    def _admit(self, action):
        self.calls[action] += 1

    def _watch_lease(self, instance, boots):
        pass
