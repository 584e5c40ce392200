"""A small made-up price list, and checks that every answer of the planner must pass."""

from collections import Counter
from dataclasses import dataclass, field

from tidemill.model.offers import ON_DEMAND, Offer
from tidemill.model.resources import GIB, USABLE_MEMORY_FRACTION, FreeResources, Resources
from tidemill.planner import History, OfferIndex
from tidemill.planner.types import Headroom

NO_LIMITS = Headroom(1_000_000)


def need(cpus=1, gib=1, gpus=0, scratch_gib=0, model=""):
    return Resources(round(cpus * 1000), int(gib * GIB), round(gpus * 1000), scratch_gib * GIB, model)


def offer(name, cpus, gib, hourly_usd, gpus=0, model="", scratch_gib=90):
    capacity = need(cpus, gib * USABLE_MEMORY_FRACTION, gpus, scratch_gib, model)
    return Offer(name, ON_DEMAND, capacity, hourly_usd, quota_group="gpu" if gpus else "standard")


OFFERS = [
    *(
        offer(f"{family}.{cpus}", cpus, cpus * gib, round(cpus * usd, 6))
        for family, gib, usd in (("c", 2, 0.04), ("m", 4, 0.045), ("r", 8, 0.06))
        for cpus in (2, 4, 8, 16, 32, 64, 128)
    ),
    offer("huge.512", 512, 8192, 120.0, scratch_gib=900),
    offer("t4.1", 8, 32, 0.75, 1, "T4"),
    offer("t4.4", 48, 192, 3.9, 4, "T4"),
    offer("l4.1", 8, 32, 1.0, 1, "L4"),
    offer("l4.8", 192, 768, 13.0, 8, "L4"),
]
OFFER_INDEX = OfferIndex(OFFERS)
BY_NAME = {each.instance_type: each for each in OFFERS}


@dataclass
class Node:
    offer: Offer
    allocations: list = field(default_factory=list)
    is_booting: bool = False
    idle_since: float | None = None

    def __post_init__(self):
        self.room = FreeResources(self.offer.capacity)
        for allocation, _ in self.allocations:
            self.room.take(allocation)


def node(name, *allocations, **settings):
    return Node(BY_NAME[name], list(allocations), **settings)


def take_all(room, wanted, jobs):
    assert jobs > 0
    for _ in range(jobs):
        assert room.fits(wanted)
        room.take(wanted)


def served(demands, purchases, headroom=NO_LIMITS):
    """Jobs by demand, once it is sure that no node is overfull and no limit is passed."""
    jobs_by_demand, millicpus = Counter(), Counter()
    for bought, contents in purchases:
        assert contents
        room = FreeResources(bought.capacity)
        millicpus[bought.quota_key] += bought.capacity.millicpus
        for index, jobs in contents:
            take_all(room, demands[index].need, jobs)
            jobs_by_demand[index] += jobs
    assert len(purchases) <= headroom.nodes
    assert hourly_usd(purchases) <= headroom.hourly_usd + 1e-9
    assert all(millicpus[group] <= limit for group, limit in headroom.millicpus.items())
    assert all(jobs_by_demand[index] <= demand.jobs for index, demand in enumerate(demands))
    return [jobs_by_demand[index] for index in range(len(demands))]


def hourly_usd(purchases):
    return sum(purchase.offer.total_hourly_usd for purchase in purchases)


def types_of(purchases):
    return Counter(purchase.offer.instance_type for purchase in purchases)


def history_of(spans, now):
    """From (need, start, duration); what has not ended by `now` is still running."""
    history = History()
    moments = [(start, False, shape, start) for shape, start, _ in spans]
    moments += [(start + length, True, shape, start) for shape, start, length in spans]
    for at, is_end, shape, start in sorted(moment for moment in moments if moment[0] <= now):
        if is_end:
            history.left(shape, start, at, ended=True)
        else:
            history.placed(shape, at)
    return history
