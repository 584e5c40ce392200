"""The controller's own machine, behind the provider's interface: its nodes are free and have no lease."""

from pathlib import Path

from tests.simulation.machines.cloud import FaultyCloud
from tidemill.model.machines import Machine, MachineState
from tidemill.providers.base import MachineAccess


class SimulatedHost(FaultyCloud):
    def __init__(self, clock):
        super().__init__(clock, prefix="local")
        self.pending_s, self.boot_s, self.shutdown_s = 0, (0.2, 0.5), (0.1, 1)

    def machines(self, expected_ids=()):
        gone = {each: Machine(each, MachineState.TERMINATED) for each in expected_ids}
        return list((gone | {each.instance_id: each for each in super().machines()}).values())

    def stop(self, instance_ids):
        self.terminate(instance_ids)

    def access(self, pool, instance_id):
        return MachineAccess(local_directory=Path(instance_id))

    def _admit(self, action):
        self.calls[action] += 1

    def _watch_lease(self, instance, boots):
        pass
