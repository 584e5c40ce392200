"""A random config for each seed."""

import dataclasses
import random

from tests.simulation.controller.simulated_controller import SITE
from tests.simulation.harness import OTHER_SITE, in_regions, lab_policy, policy_of, pool_policy
from tests.simulation.machines.lab import LAB
from tests.simulation.seeded.host_faults import LOST_AFTERS_S
from tidemill.model.offers import MARKETS
from tidemill.model.policy import Budget, Limits
from tidemill.providers.local.definition import LOCAL

LAYOUTS = [
    *[{"pool": SITE}] * 2,
    {"pool": SITE, "spare": SITE},
    {"pool": SITE, "spare": OTHER_SITE},
    {"here": LOCAL, "pool": SITE},
    {"here": LOCAL, "pool": SITE, "spare": OTHER_SITE},
]
LAB_LAYOUTS = [{"pool": LAB}, {"lab": LAB, "pool": SITE}]
MAX_PRICES = (None, 3.0, 3.0, 5.0)  # each above every usual price
OVERFLOW_AFTERS_S = (0.0, 0.0, 40.0, 900.0)


def random_policy(seed, has_lab=False, has_regions=False):
    choose = random.Random(f"policy {seed}").choice
    pools = [_pool(name, site, choose) for name, site in choose(LAB_LAYOUTS if has_lab else LAYOUTS).items()]
    pools = [in_regions(pool) if has_regions and pool.name == "pool" else pool for pool in pools]
    choose_wait = random.Random(f"overflow {seed}").choice
    pools = [dataclasses.replace(pool, overflow_after_s=choose_wait(OVERFLOW_AFTERS_S)) for pool in pools]
    max_price = random.Random(f"price {seed}").choice(MAX_PRICES)
    pools = [dataclasses.replace(pool, max_price=max_price) for pool in pools]
    fleet = Limits(hourly_usd=choose([None, None, 1.5, 4.0]), daily_usd=choose([None, None, None, 0.5, 2.0]))
    per_user = choose([Limits(), Limits(), Limits(), Limits(hourly_usd=1.4), Limits(daily_usd=0.4)])
    return policy_of(*pools, budget=Budget(fleet, per_user, choose(["drain", "stop"])))


def _pool(name, site, choose):
    if site == LAB:
        return lab_policy(name, choose(LOST_AFTERS_S))
    return _local_pool(name, choose) if site == LOCAL else _rented_pool(name, site, choose)


def _local_pool(name, choose):
    return pool_policy(name, LOCAL, LOCAL, max_nodes=choose([1, 2]), idle_timeout_s=choose([0, 300]))


def _rented_pool(name, site, choose):
    return pool_policy(
        name,
        site,
        market=choose(MARKETS),
        min_nodes=choose([0, 0, 0, 1]),
        max_nodes=choose([2, 4, 8]),
        idle_timeout_s=choose([0, 60, 300]),
        keep_stopped_s=choose([0, 600]),
        boot_timeout_s=300,
        lost_after_s=choose([300, 1800]),
    )
