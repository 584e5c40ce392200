"""The simulated cloud, set up for the contract that every provider must keep."""

import itertools

from tests.simulation.clock import Clock
from tests.simulation.harness import offers_of
from tests.simulation.machines.cloud import FaultyCloud
from tidemill.model.machines import LaunchOrder

SETTLING_S = 60


class SimulatedRig:
    def __init__(self):
        self.provider = FaultyCloud(Clock(0))
        self._numbers = itertools.count()

    def restart(self):
        self.provider.clock.run(SETTLING_S)

    def offers(self):
        return offers_of()

    def prepare(self, count=1):
        name = f"launch-{next(self._numbers)}"
        return self.provider.prepare(
            None, LaunchOrder(name, name, "", "pool", self.offers()[0], 1, count, "")
        )

    def launch(self, count=1):
        return [machine.instance_id for machine in self.provider.launch(self.prepare(count))]

    def states(self, expected_ids=()):
        self.restart()
        return {machine.instance_id: machine.state.value for machine in self.provider.machines(expected_ids)}
