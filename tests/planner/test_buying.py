import subprocess
import sys
from dataclasses import replace
from random import Random

import pytest

from tests.planner.price_list import (
    BY_NAME,
    NO_LIMITS,
    OFFER_INDEX,
    OFFERS,
    history_of,
    hourly_usd,
    need,
    offer,
    served,
    types_of,
)
from tidemill.model.offers import ON_DEMAND
from tidemill.planner import OfferIndex, buy
from tidemill.planner.types import Demand, Headroom

STANDARD = ("", ON_DEMAND, "standard")


def buy_all(demands, forecast=None, offer_index=OFFER_INDEX):
    purchases = buy(offer_index, demands, NO_LIMITS, forecast)
    assert served(demands, purchases) == [demand.jobs for demand in demands]
    return purchases


@pytest.mark.parametrize(
    ("wanted", "name"),
    [
        (need(), "c.2"),
        (need(2, 4), "m.2"),  # the system keeps a part of c.2's 4 GiB
        (need(4, 15, 1), "t4.1"),
        (need(4, 15, 1, model="L4"), "l4.1"),
        (need(1, 1, 8), "l4.8"),
        (need(scratch_gib=500), "huge.512"),
    ],
)
def test_one_job_gets_the_cheapest_type_that_holds_it(wanted, name):
    assert OFFER_INDEX.cheapest(wanted) is OFFER_INDEX.holding(wanted)[0] is BY_NAME[name]
    assert types_of(buy_all([Demand(wanted, 1)])) == {name: 1}


def test_ties_go_to_the_earlier_offer_and_disks_count():
    first, second = offer("first", 2, 4, 0.1), offer("second", 4, 8, 0.1)
    assert OfferIndex([first, second]).cheapest(need()) is first
    assert OfferIndex([second, first]).cheapest(need()) is second
    assert OfferIndex([replace(first, disk_hourly_usd=0.01), second]).cheapest(need()) is second


def test_a_flood_gets_a_good_unit_price_and_not_each_jobs_cheapest_type():
    assert hourly_usd(buy_all([Demand(need(1, 2), 5000)])) / 5000 < 0.0445  # alone on c.2 each costs 0.08


def test_at_equal_prices_small_nodes_win_as_they_can_be_given_back_one_by_one():
    assert types_of(buy_all([Demand(need(2, 1), 64)])) == {"c.2": 64}


def test_shapes_that_complement_each_other_share_nodes():
    demands = [Demand(need(1, 26), 100), Demand(need(7, 3), 100)]
    assert hourly_usd(buy_all(demands)) == pytest.approx(100 * BY_NAME["m.8"].hourly_usd)


def test_a_gpu_share_never_spans_two_devices():
    offer_index = OfferIndex([BY_NAME["t4.4"]])
    assert len(buy_all([Demand(need(gpus=0.6), 6)], offer_index=offer_index)) == 2
    assert (
        len(buy_all([Demand(need(gpus=0.4), 40), Demand(need(gpus=0.6), 40)], offer_index=offer_index)) == 10
    )


@pytest.mark.parametrize(("shapes", "most_above"), [(30, 1.02), (600, 1.04)])
def test_nodes_that_were_cut_into_jobs_are_packed_again_nearly_as_well(shapes, most_above):
    random, demands, whole = Random(shapes), [], BY_NAME["c.32"]
    for _ in range(shapes // 3):
        parts = [random.randint(4000, 12_000) for _ in range(2)]
        demands += [Demand(need(part / 1000, part / 1000), 5) for part in (*parts, 32_000 - sum(parts))]
    assert hourly_usd(buy_all(demands)) <= most_above * whole.hourly_usd * 5 * (shapes // 3)


def test_a_cap_on_nodes_buys_large_nodes_of_a_good_unit_price():
    cap = Headroom(4)
    for jobs, expected in ((500, 500), (50_000, 512)):
        demands = [Demand(need(), jobs)]
        purchases = buy(OFFER_INDEX, demands, cap)
        assert served(demands, purchases, cap) == [expected]
        assert types_of(purchases) == {"c.128": 4}


@pytest.mark.parametrize("nodes", [1, 3, 100])
def test_a_quota_is_used_whole(nodes):
    demands, quota = (
        [Demand(need(), 500)],
        Headroom(nodes, millicpus={STANDARD: 32_000, ("", ON_DEMAND, "gpu"): 0}),
    )
    assert served(demands, buy(OFFER_INDEX, demands, quota), quota) == [32]


def test_a_job_too_big_for_the_headroom_blocks_nobody():
    demands, budget = [Demand(need(4, 15, 8), 1), Demand(need(9999), 1), Demand(need(), 4)], Headroom(9, 1.0)
    assert served(demands, buy(OFFER_INDEX, demands, budget), budget) == [0, 0, 4]


def test_a_budget_serves_earlier_demands_first_and_is_used_up():
    demands, budget = [Demand(need(), 1), Demand(need(4, 15, 1), 2), Demand(need(), 900)], Headroom(20, 2.0)
    purchases = buy(OFFER_INDEX, demands, budget)
    assert served(demands, purchases, budget)[:2] == [1, 2]
    assert hourly_usd(purchases) > 2.0 - BY_NAME["c.2"].hourly_usd


def test_the_last_node_is_sized_for_the_first_demand():
    demands, cap = [Demand(need(1, 200), 4), Demand(need(), 5000)], Headroom(1)
    assert served(demands, buy(OFFER_INDEX, demands, cap), cap)[0] == 4


def test_free_offers_and_empty_requests_are_no_trouble():
    free = OfferIndex([replace(each, hourly_usd=0.0) for each in OFFERS])
    demands = [Demand(need(), 2000), Demand(need(3), 0), Demand(need(2), 70)]
    buy_all(demands, offer_index=free)
    assert len(buy(free, demands, Headroom(1, 0.0))) == 1
    assert (
        buy(OFFER_INDEX, [], NO_LIMITS)
        == buy(OfferIndex([]), demands, NO_LIMITS)
        == buy(OFFER_INDEX, demands, Headroom(0))
        == []
    )


def waves(durations_s):
    return [(need(1, 2), wave * 1e6, length) for wave in range(12) for length in durations_s]


def test_jobs_that_end_at_very_different_times_are_spread_over_smaller_nodes():
    demands, now = [Demand(need(1, 2), 580)], 13e6
    together = buy_all(demands, history_of(waves([3600] * 30), now).forecast(now))
    apart = buy_all(demands, history_of(waves([60 * 1.3**step for step in range(30)]), now).forecast(now))
    assert len(apart) >= 290
    assert hourly_usd(together) <= hourly_usd(apart) < 580 * BY_NAME["c.2"].hourly_usd


def test_a_steady_flow_gets_a_node_with_room_for_the_next_job_and_a_trickle_does_not():
    demands = [Demand(need(1, 2), 1)]
    for gap_s, name in ((5, "m.2"), (50_000, "c.2")):
        now = 600 * gap_s
        forecast = history_of([(need(1, 2), n * gap_s, 900) for n in range(600)], now).forecast(now)
        assert types_of(buy_all(demands, forecast)) == {name: 1}
        assert types_of(buy(OFFER_INDEX, demands, Headroom(1, 0.085), forecast)) == {"c.2": 1}


def test_small_requests_import_no_solver():
    script = """if True:
        import sys
        from tidemill.model.offers import Offer
        from tidemill.model.resources import Resources
        from tidemill.planner import OfferIndex, buy
        from tidemill.planner.types import Demand, Headroom
        index = OfferIndex([Offer("a", "on-demand", Resources(8000, 100), 1.0)])
        assert buy(index, [Demand(Resources(1000, 1), 5000)], Headroom(20))
        assert buy(index, [Demand(Resources(1000, size), 2) for size in (1, 2, 3)], Headroom(20))
        assert not {"numpy", "highspy"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script], check=True)
