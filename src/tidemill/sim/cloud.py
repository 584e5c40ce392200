"""One site's machines on a virtual clock. No call fails here: the fault simulation's subclass adds that."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tidemill.model.machines import ENDING, UP, LaunchOrder, Machine, MachineState
from tidemill.model.offers import SPOT, Offer
from tidemill.sim.clock import VirtualClock

SHUTDOWN_S = 30.0  # until a machine is listed as stopped or terminated
BY_USER, BY_SPOT = "shut down on request", "reclaimed"


@dataclass(eq=False)
class Instance:
    id: str
    launch_id: str
    pool: str
    offer: Offer
    state: MachineState = MachineState.PENDING
    boots: int = 0
    started_at: float = 0.0
    reason: str = ""  # why it last left `running`
    reason_at: float | None = None
    listed: Machine = field(init=False)

    @property
    def address(self) -> str:
        return f"{self.id}/{self.boots}" if self.state is MachineState.RUNNING else ""


class SimulatedCloud:
    def __init__(self, clock: VirtualClock, prefix: str) -> None:
        self.clock = clock
        self.instances: dict[str, Instance] = {}
        self.on_change: Callable[[Instance], None] = lambda instance: None
        self.on_notice: Callable[[Instance], None] = lambda instance: None
        self._ids = (f"{prefix}-{number}" for number in itertools.count(1))

    def add_instance(self, order: LaunchOrder) -> Instance:
        instance = self._new_instance(next(self._ids), order)
        self.instances[instance.id] = instance
        self._boot(instance)
        return instance

    def machines(self) -> list[Machine]:
        """A terminated machine is listed once more, and then forgotten."""
        machines = [instance.listed for instance in self.instances.values()]
        for machine in machines:
            if machine.state is MachineState.TERMINATED:
                del self.instances[machine.instance_id]
        return machines

    def start(self, instance_ids: Sequence[str]) -> None:
        for instance in self._find(instance_ids):
            if instance.state is MachineState.STOPPED:
                self._boot(instance)

    def stop(self, instance_ids: Sequence[str]) -> None:
        for instance in self._find(instance_ids):
            if instance.offer.market != SPOT and instance.state is MachineState.RUNNING:
                self.shut_down(instance, MachineState.STOPPING, BY_USER)

    def terminate(self, instance_ids: Sequence[str]) -> None:
        for instance in self._find(instance_ids):
            self.shut_down(instance, MachineState.SHUTTING_DOWN, BY_USER)

    def reclaim(self, instance: Instance, notice_s: float) -> None:
        if instance.state in UP:
            if notice_s:
                self.on_notice(instance)
            self.clock.after(notice_s, self.shut_down, instance, MachineState.SHUTTING_DOWN, BY_SPOT)

    def shut_down(self, instance: Instance, state: MachineState, reason: str) -> None:
        if instance.state not in ENDING:
            instance.reason, instance.reason_at = reason, self.clock.now
            self._set_state(instance, state)
            self.clock.after(self._shutdown_s(), self._finish_shutdown, instance, state)

    def _finish_shutdown(self, instance: Instance, state: MachineState) -> None:
        if instance.state is state:
            self._set_state(instance, MachineState.TERMINATED if state in ENDING else MachineState.STOPPED)

    def _boot(self, instance: Instance, state: MachineState = MachineState.RUNNING) -> None:
        instance.boots += 1
        instance.started_at, instance.reason, instance.reason_at = self.clock.now, "", None
        self._set_state(instance, state)

    def _set_state(self, instance: Instance, state: MachineState) -> None:
        instance.state = state
        where = (instance.launch_id, instance.address, f"private/{instance.id}", instance.offer.instance_type)
        why = (instance.reason, instance.reason == BY_SPOT, instance.reason_at, instance.started_at)
        instance.listed = Machine(instance.id, state, *where, *why)
        self.on_change(instance)

    def _new_instance(self, instance_id: str, order: LaunchOrder) -> Instance:
        return Instance(instance_id, order.launch_id, order.pool, order.offer)

    def _find(self, instance_ids: Sequence[str]) -> list[Instance]:
        return [self.instances[each] for each in instance_ids if each in self.instances]

    def _shutdown_s(self) -> float:
        return SHUTDOWN_S
