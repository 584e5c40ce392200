"""GPUs by their memory, and by a list of models."""

from dataclasses import replace
from random import Random

import pytest

from tests.planner.price_list import NO_LIMITS, need, offer, served, types_of
from tidemill.model.resources import GIB, MIB, gpu_memory_as_sold
from tidemill.planner import OfferIndex, buy
from tidemill.planner.types import Demand
from tidemill.providers.ec2.catalog.price_files import built_in_prices, read_prices

CARDS = [("T4", 16, 0.5), ("L4", 24, 0.8), ("A10G", 24, 1.0), ("A100", 40, 2.7), ("A100", 80, 3.4)]


def gpus(count=1, models="", gib=0):
    return need(gpus=count, model=models)._replace(gpu_memory_bytes=gib * GIB)


def machine(model, gib, hourly_usd, count):
    plain = offer(f"{model}-{gib}x{count}", 8 * count, 32 * count, hourly_usd * count**0.9, count, model)
    return replace(plain, capacity=plain.capacity._replace(gpu_memory_bytes=gib * GIB))


OFFER_INDEX = OfferIndex([machine(*card, count) for card in CARDS for count in (1, 4)])


@pytest.mark.parametrize(
    ("wanted", "name"),
    [
        (gpus(), "T4-16x1"),
        (gpus(gib=16), "T4-16x1"),
        (gpus(gib=17), "L4-24x1"),
        (gpus(models="A100,A10G"), "A10G-24x1"),
        (gpus(models="A100,T4", gib=24), "A100-40x1"),
        (gpus(2, "A100", 41), "A100-80x4"),
    ],
)
def test_the_cheapest_card_that_suits_is_bought(wanted, name):
    assert types_of(buy(OFFER_INDEX, [Demand(wanted, 1)], NO_LIMITS, None)) == {name: 1}


def test_one_models_name_is_not_a_part_of_anothers():
    assert OFFER_INDEX.cheapest(gpus(models="A10,L40S")) is None


def test_jobs_share_a_card_that_suits_them_all():
    demands = [Demand(gpus(0.5, "A10G,T4"), 1), Demand(gpus(0.5, "A10G,L4"), 1)]
    assert types_of(buy(OFFER_INDEX, demands, NO_LIMITS, None)) == {"A10G-24x1": 1}


@pytest.mark.parametrize("seed", range(6))
def test_no_job_of_a_mixed_burst_gets_a_card_that_it_refused(seed):
    random = Random(seed)
    lists = ["", "A100", "A100,T4", "A100,A10G,L4"]
    shapes = {
        gpus(random.choice([0.5, 1, 2]), random.choice(lists), random.choice([0, 20, 48])) for _ in range(8)
    }
    demands = [Demand(shape, random.randint(1, 20)) for shape in sorted(shapes)]
    assert served(demands, buy(OFFER_INDEX, demands, NO_LIMITS, None)) == [demand.jobs for demand in demands]


@pytest.mark.parametrize(
    ("reported_mib", "sold_mib"),
    [(15360, 16384), (22888, 24576), (23028, 24576), (45776, 49152), (81559, 81920), (28000, 28000), (0, 0)],
)
def test_a_card_counts_as_the_size_that_it_is_sold_as(reported_mib, sold_mib):
    assert gpu_memory_as_sold(reported_mib * MIB) == sold_mib * MIB


def test_price_lists_know_the_cards_memory(tmp_path):
    assert all(kind.gpu_memory_bytes for kind in built_in_prices() if kind.gpus)
    path = tmp_path / "prices.csv"
    path.write_text(
        "instance_type,cpus,memory_gib,gpus,gpu_model,gpu_memory_gib,on_demand_usd\n"
        "p4d.24xlarge,96,1152,8,A100,,22\np4de.24xlarge,96,1152,8,,,27\nx.big,4,16,1,X1,22.4,1\ny.big,4,16,1,Y1,,1\n"
    )
    assert [kind.gpu_memory_bytes / GIB for kind in read_prices(path)] == [40, 80, 24, 0]
