"""What goes wrong with one region of a pool that has two. Each is given the run's `Faults` and a time."""

import dataclasses
from functools import partial

from tests.simulation.harness import REGIONS, in_regions
from tidemill.model.machines import Fault


def silent_region(faults, for_s):
    """Its machines may be out of reach too."""
    sim = faults.sim
    cloud = sim.clouds[REGIONS[_some_region(sim)][0]]
    faults.for_a_while(for_s, cloud, "refusing", Fault.UNKNOWN, None)
    for machine in cloud.alive.values() if sim.clock.chance(0.5) else ():
        faults.cut_off(machine, for_s)


def unpriced_region(faults, for_s):
    sim = faults.sim
    region = _some_region(sim)
    sim.controller.offer_faults[region] = sim.clock.random.choice([Fault.DENIED, Fault.INVALID, 60.0])
    faults.after(for_s, partial(sim.controller.offer_faults.pop, region, None))
    sim.configure(sim.policy)


def removed_region(faults, for_s):
    def use(*regions):
        pools = {**sim.policy.pools, "pool": in_regions(sim.policy.pools["pool"], *regions)}
        sim.configure(dataclasses.replace(sim.policy, pools=pools))

    sim = faults.sim
    use(_some_region(sim))
    faults.after(for_s, use)


def _some_region(sim):
    return sim.clock.random.choice(list(REGIONS))


REGION_KINDS = [silent_region, unpriced_region, removed_region]
