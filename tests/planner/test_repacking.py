"""Which nodes are emptied, and where their jobs go."""

from random import Random

import pytest

from tests.planner.price_list import NO_LIMITS, OFFERS, need, take_all
from tidemill.model.resources import FreeResources
from tidemill.planner import OfferIndex, repacking
from tidemill.planner.repacking import Node, RunningJob, repack
from tidemill.planner.types import Headroom

BY_NAME = {each.instance_type: each for each in OFFERS}
DAY_S = 86400


def node(name, instance_type, needs, age_s=DAY_S, pause_s=60):
    offer = BY_NAME[instance_type]
    room, jobs = FreeResources(offer.capacity), []
    for each in needs:
        if room.fits(each):
            room.take(each)
            jobs.append(RunningJob(f"{name}/{len(jobs)}", each, age_s, pause_s))
    return Node(name, offer.hourly_usd, room, jobs)


def bought(nodes, headroom=NO_LIMITS):
    plans = repack(OfferIndex(OFFERS), nodes, headroom, idle_s=0)
    return [[offer.instance_type for offer, _ in plan.purchases] for plan in plans]


@pytest.mark.parametrize(
    ("age_s", "pause_s", "moves"), [(DAY_S, 60, True), (400, 60, False), (DAY_S, DAY_S, False)]
)
def test_a_half_empty_node_is_left_once_the_saving_pays_for_the_pause(age_s, pause_s, moves):
    assert bought([node("a", "c.16", [need(8)], age_s, pause_s)]) == [["c.8"]] * moves


def test_nodes_that_could_not_shrink_alone_are_merged():
    nodes = [node(name, "c.8", [need(5)]) for name in "abc"]
    assert bought(nodes[:2]) == []
    assert bought(nodes) == [["c.16"]]
    assert bought(nodes, Headroom(0)) == []


def test_room_on_another_node_needs_no_headroom():
    assert bought([node("a", "c.8", [need(2)]), node("b", "c.8", [need(6)])], Headroom(0)) == [[]]


def test_jobs_of_many_shapes_go_to_one_smaller_node():
    needs = [need(1 + step / 100) for step in range(repacking.MAX_SHAPES + 4)]
    assert bought([node("a", "c.64", needs)]) == [["c.16"]]


@pytest.mark.parametrize("seed", range(10))
def test_every_plan_fits_places_each_job_once_and_lowers_the_price(seed):
    random = Random(seed)
    shapes = [need(1), need(3, 10), need(2, 4, 0.5)]
    names = random.choices(["c.8", "m.16", "r.32", "t4.1"], k=12)
    nodes = [node(str(at), name, random.choices(shapes, k=3)) for at, name in enumerate(names)]
    rooms, emptied = {each.id: each.room.copy() for each in nodes}, set()
    plans = list(repack(OfferIndex(OFFERS), nodes, Headroom(3), idle_s=300))
    assert plans and sum(len(plan.purchases) for plan in plans) <= 3
    for plan in plans:
        placed = [job for _, job in plan.fills] + [job for _, jobs in plan.purchases for job in jobs]
        assert sorted(placed) == sorted(job for source in plan.sources for job in source.jobs)
        assert sum(x.hourly_usd for x, _ in plan.purchases) < sum(x.hourly_usd for x in plan.sources)
        assert emptied.isdisjoint(source.id for source in plan.sources)
        emptied |= {source.id for source in plan.sources}
        for host, job in plan.fills:
            take_all(rooms[host.id], job.need, 1)
        for offer, jobs in plan.purchases:
            room = FreeResources(offer.capacity)
            for job in jobs:
                take_all(room, job.need, 1)
    assert emptied.isdisjoint(host.id for plan in plans for host, _ in plan.fills)
