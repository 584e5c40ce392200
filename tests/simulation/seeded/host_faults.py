"""What goes wrong with a lab's own hosts. Each is given the run's `Faults` and a length of time."""

import dataclasses
import math
from functools import partial

from tests.simulation.machines.lab import LAB, SIZES

LOST_AFTERS_S = (math.inf, 30.0, 120.0, 900.0)
AGENT_START_S = 0.5


def silent_host(faults, for_s):
    _cut_off(faults, _some_host(faults.sim), for_s)


def rebooting_host(faults, for_s):
    sim = faults.sim
    sim.lab.reboot(_some_host(sim), for_s)
    sim.controller.check_links()


def dead_agent(faults, for_s):
    """Mostly while nobody can start another."""
    sim = faults.sim
    name = _some_host(sim)
    for instance in sim.lab.instances_on(name):
        instance.answers_at = max(instance.answers_at, sim.clock.now + AGENT_START_S)
        instance.agent.die()
    sim.controller.check_links()
    if sim.clock.chance(0.7):
        _cut_off(faults, name, for_s)


def new_lost_after(faults, for_s):
    """Mostly while a host cannot hear of it, or a moment before."""
    sim, random = faults.sim, faults.sim.clock.random

    def edit():
        pools = {
            name: dataclasses.replace(pool, lost_after_s=random.choice(LOST_AFTERS_S))
            if pool.site == LAB
            else pool
            for name, pool in sim.policy.pools.items()
        }
        sim.configure(dataclasses.replace(sim.policy, pools=pools))

    faults.after(random.choice([0, 0.3, 10]), edit)
    if sim.clock.chance(0.8):
        faults.after(random.uniform(0, 1), partial(silent_host, faults, for_s))


def stranger_on_a_gpu(faults, for_s):
    sim, random = faults.sim, faults.sim.clock.random
    name = random.choice([name for name, (_, _, gpus) in SIZES.items() if gpus])
    for index in random.choice([[0], [1], [0, 1]]):
        sim.lab.take_gpu(name, index)
        faults.after(for_s, partial(sim.lab.leave_gpu, name, index))


def drained_host(faults, for_s):
    faults.drain_for(for_s, _some_host(faults.sim))


def removed_host(faults, for_s):
    sim = faults.sim
    sim.set_hosts(sorted(SIZES.keys() - {_some_host(sim)}))
    faults.after(for_s, partial(sim.set_hosts, SIZES))


HOST_KINDS = [
    silent_host,
    rebooting_host,
    dead_agent,
    new_lost_after,
    stranger_on_a_gpu,
    drained_host,
    removed_host,
]


def _cut_off(faults, name, for_s):
    faults.sim.lab.cut_off(name)
    faults.sim.controller.check_links()
    faults.after(for_s, partial(faults.sim.lab.cut_off, name, False))


def _some_host(sim):
    """More often a busy one."""
    weights = [1 + 5 * any(each.agent.running for each in sim.lab.instances_on(name)) for name in SIZES]
    return sim.clock.random.choices(list(SIZES), weights)[0]
