"""Jobs with deadlines, in pools that prefer spot, while each zone's spot machines come and go."""

import dataclasses

from tests.simulation.harness import job
from tests.simulation.machines.cloud import SPOT_NOTICE_S
from tidemill.model.deadlines import after_submit
from tidemill.model.offers import SPOT, SPOT_FIRST

SUBMITS = (2, 4)
MEAN_SPELL_S = 900


def preferring_spot(policy):
    pools = {
        name: dataclasses.replace(pool, market=SPOT_FIRST) if pool.capabilities.costs_money else pool
        for name, pool in policy.pools.items()
    }
    return dataclasses.replace(policy, pools=pools)


def schedule(sim, workload, within_s):
    clock, random = sim.clock, sim.clock.random
    for _ in range(random.randint(*SUBMITS)):
        clock.after(random.uniform(0, within_s / 2), workload.act, _timed)
    for cloud in sim.clouds.values():
        for zone in "ab":
            at_s = random.choice([0, random.expovariate(1 / MEAN_SPELL_S)])
            while at_s < within_s:
                clock.after(at_s, _sell_out, cloud, zone, random.choice([0, SPOT_NOTICE_S]))
                at_s += random.expovariate(1 / MEAN_SPELL_S)
                clock.after(min(at_s, within_s), cloud.zones_without_spot.discard, zone)
                at_s += random.expovariate(1 / MEAN_SPELL_S)


def _sell_out(cloud, zone, notice_s):
    cloud.zones_without_spot.add(zone)
    for instance in list(cloud.alive.values()):
        if (instance.offer.market, instance.offer.zone) == (SPOT, zone):
            cloud.reclaim(instance, notice_s)


def _timed(random):
    seconds = random.choice([300, 2000])
    yield job(
        seconds,
        duration_s=seconds,
        deadline=after_submit(seconds * random.choice([0.5, 1.5, 3, 10])),
        resumable=random.random() < 0.6,
        **random.choice([{}, {"cpus": 2}, {"gpus": 1}, {"nodes": 2}, {"array": 4, "max_parallel": 2}]),
    )
