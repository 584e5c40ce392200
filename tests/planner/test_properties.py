"""Seeded requests of every kind: nothing is overfull, no limit is passed, and answers repeat."""

from collections import Counter
from random import Random

import pytest

from tests.planner.price_list import (
    NO_LIMITS,
    OFFER_INDEX,
    OFFERS,
    Node,
    history_of,
    hourly_usd,
    need,
    served,
    take_all,
)
from tidemill.model.offers import ON_DEMAND
from tidemill.model.resources import FreeResources
from tidemill.planner import OfferIndex, buy, fill
from tidemill.planner.fitting import copies_in, copies_on, footprint
from tidemill.planner.types import Demand, Headroom

NOW = 1e6


def random_need(random):
    gpus = random.choice([0, 0, 0, 0.1, 0.25, 0.33, 0.5, 0.7, 1, 2, 8])
    model = random.choice(["", "", "", "T4", "L4"]) if gpus else ""
    cpus, gib = random.choice([0.25, 1, 1, 3, 6, 20, 700]), random.choice([0, 0.5, 2, 7.4, 30, 300])
    return need(cpus, gib, gpus, random.choice([0, 0, 0, 20]), model)


def random_demands(random):
    needs = [random_need(random) for _ in range(random.choice([1, 2, 4, 12]))]
    return [Demand(random.choice(needs), random.choice([1, 1, 2, 9, 70])) for _ in range(len(needs) + 1)]


def random_forecast(random, demands):
    spans = [
        (random.choice(demands).need, NOW - random.uniform(0, 9000), random.expovariate(1e-3))
        for _ in range(40)
    ]
    return history_of(spans, NOW).forecast(NOW)


@pytest.mark.parametrize("seed", range(25))
def test_with_no_limit_every_job_is_served_for_no_more_than_a_node_each(seed):
    demands = random_demands(Random(seed))
    purchases = buy(OFFER_INDEX, demands, NO_LIMITS)
    assert served(demands, purchases) == [
        jobs if OFFER_INDEX.holding(shape) else 0 for shape, jobs in demands
    ]
    alone_usd = sum(
        OFFER_INDEX.holding(shape)[0].hourly_usd * jobs
        for shape, jobs in demands
        if OFFER_INDEX.holding(shape)
    )
    assert hourly_usd(purchases) <= alone_usd + 1e-9
    assert buy(OfferIndex(OFFERS), demands, NO_LIMITS) == purchases


@pytest.mark.parametrize("seed", range(60))
def test_no_limit_is_passed_and_no_job_waits_while_a_node_could_be_bought(seed):
    random = Random(seed)
    demands = random_demands(random)
    quotas = {
        ("", ON_DEMAND, group): random.choice([0, 8000, 200_000])
        for group in ("standard", "gpu")
        if random.random() < 0.4
    }
    headroom = Headroom(random.choice([1, 3, 20]), random.choice([0.1, 3, 40, float("inf")]), quotas)
    purchases = buy(OFFER_INDEX, demands, headroom, random_forecast(random, demands) if seed % 2 else None)
    counts = served(demands, purchases, headroom)
    for demand, count in zip(demands, counts, strict=True):
        for offer in OFFER_INDEX.holding(demand.need) if count < demand.jobs else ():
            bought = [*(purchase.offer for purchase in purchases), offer]
            millicpus = sum(
                each.capacity.millicpus for each in bought if each.quota_group == offer.quota_group
            )
            assert (
                len(bought) > headroom.nodes
                or sum(each.hourly_usd for each in bought) > headroom.hourly_usd
                or millicpus > quotas.get(offer.quota_key, millicpus)
            )


def test_hundreds_of_shapes_with_gpu_shares_and_models_are_all_served():
    random = Random(0)
    needs = [
        shape._replace(memory_bytes=random.randrange(1 << 34))
        for shape in (random_need(random) for _ in range(330))
    ]
    demands = [Demand(shape, 2) for shape in needs if OFFER_INDEX.cheapest(shape)]
    assert len(demands) > 200
    assert served(demands, buy(OFFER_INDEX, demands, NO_LIMITS)) == [2] * len(demands)


@pytest.mark.parametrize("seed", range(40))
def test_fills_fit_repeat_and_leave_the_hosts_as_they_were(seed):
    random = Random(seed)
    demands, hosts = random_demands(random), []
    for offer in random.choices(OFFERS, k=random.choice([3, 90])):
        allocations = [
            (shape, NOW - random.uniform(0, 1e5))
            for shape in [random_need(random)]
            if offer.capacity.holds(shape)
        ]
        hosts.append(Node(offer, allocations, idle_since=None if allocations else NOW - 9))
    forecast = random_forecast(random, demands)
    fills = fill(OFFER_INDEX, demands, hosts, NOW, forecast)
    assert fills == fill(OFFER_INDEX, demands, hosts, NOW, forecast)
    placed = Counter()
    for host_index, demand_index, jobs in fills:
        take_all(hosts[host_index].room, demands[demand_index].need, jobs)
        placed[demand_index] += jobs
    for index, (shape, jobs) in enumerate(demands):
        assert placed[index] <= jobs
        if placed[index] < jobs:
            assert not any(
                host.offer is OFFER_INDEX.cheapest(shape) and host.room.fits(shape) for host in hosts
            )


def test_the_planners_arithmetic_agrees_with_a_room():
    random = Random(0)
    for _ in range(300):
        capacity = random.choice(OFFERS[-5:]).capacity
        room, load = FreeResources(capacity), []
        for shape in (random_need(random) for _ in range(4)):
            twin, copies = room.copy(), 0
            while twin.fits(shape):
                twin.take(shape)
                copies += 1
            assert copies == copies_in(room, shape)
            assert load or copies == copies_on(capacity, shape)
            if copies:
                load.append((shape, random.randint(1, min(copies, 5))))
                take_all(room, *load[-1])
        assert footprint(load).milligpus == 1000 * sum(free < 1000 for free in room.gpus)
