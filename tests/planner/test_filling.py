from tests.planner.price_list import OFFER_INDEX, history_of, need, node
from tidemill.planner import Forecast, History, OfferIndex, fill
from tidemill.planner.history import MAX_SHAPES
from tidemill.planner.types import Demand, Fill

NOW, DAY_S = 100 * 86400.0, 86400.0
ONE = [Demand(need(), 1)]


def test_a_job_takes_a_node_of_the_type_that_would_be_bought_for_it():
    for host in (
        node("c.2", idle_since=NOW - DAY_S),
        node("c.2", (need(), NOW)),
        node("c.2", is_booting=True),
    ):
        assert fill(OFFER_INDEX, ONE, [host], NOW) == [Fill(0, 0, 1)]


def test_a_small_job_does_not_keep_a_dear_node_alive():
    assert fill(OFFER_INDEX, ONE, [node("l4.8", idle_since=NOW - 10)], NOW) == []


def test_a_job_rides_beside_one_that_will_outlast_it_and_not_beside_one_that_will_not():
    short, long, guest = need(6, 2), need(6, 3), need(2, 2)
    lengths_s = {short: 300, long: 9 * DAY_S, guest: 3600}
    spans = [(shape, day * DAY_S, length_s) for shape, length_s in lengths_s.items() for day in range(40)]
    forecast, demands = history_of(spans, NOW).forecast(NOW), [Demand(guest, 1)]
    hosts = [node("c.8", (short, NOW - 60)), node("c.8", (long, NOW - 60))]
    assert fill(OFFER_INDEX, demands, hosts, NOW, forecast) == [Fill(1, 0, 1)]
    assert fill(OFFER_INDEX, demands, hosts[:1], NOW, forecast) == []


def test_with_no_history_an_old_allocation_is_expected_to_stay_longest():
    hosts = [node("c.2", (need(), NOW - age_s)) for age_s in (600, 20 * DAY_S, 7200)]
    assert fill(OFFER_INDEX, ONE, hosts, NOW) == [Fill(1, 0, 1)]


def test_a_used_node_goes_before_an_idle_one_which_can_then_leave():
    hosts = [node("c.2", idle_since=NOW - 5), node("c.2", (need(), NOW - 3600))]
    assert fill(OFFER_INDEX, ONE, hosts, NOW) == [Fill(1, 0, 1)]


def test_a_new_wave_reuses_the_large_nodes_that_the_last_one_left():
    hosts = [node("c.128", idle_since=NOW - 100) for _ in range(3)]
    assert [each.jobs for each in fill(OFFER_INDEX, [Demand(need(), 400)], hosts, NOW)] == [128] * 3


def test_latecomers_join_the_large_node_that_their_burst_has_just_got():
    host = node("c.128", *[(need(), NOW - 5)] * 100, is_booting=True)
    for jobs in (1, 20):
        assert fill(OFFER_INDEX, [Demand(need(), jobs)], [host], NOW) == [Fill(0, 0, jobs)]


def test_an_idle_node_takes_a_mixture_that_fills_it():
    demands = [Demand(need(8, 8 + shape / 10), 1) for shape in range(8)]
    assert len(fill(OFFER_INDEX, demands, [node("c.64", idle_since=NOW)], NOW)) == 8


def test_every_suitable_node_of_a_large_fleet_is_found():
    hosts = [node("huge.512", (need(511), NOW)) for _ in range(500)]
    hosts += [node("c.2", idle_since=NOW) for _ in range(500)]
    fills = fill(OFFER_INDEX, [Demand(need(), 1000)], hosts, NOW)
    assert sum(each.jobs for each in fills) == 1000


def test_a_job_that_no_offer_holds_takes_any_node_with_room():
    assert fill(OfferIndex([]), ONE, [node("l4.8", idle_since=NOW)], NOW) == [Fill(0, 0, 1)]


def test_the_forecast_learns_from_endings_and_from_jobs_that_go_on():
    quick, lasting = need(1), need(2)
    spans = [(quick, n * 1000.0, 100) for n in range(100)] + [(lasting, n * 1000.0, 1e9) for n in range(100)]
    durations = history_of(spans, 1e6).forecast(1e6).durations
    unknown_s = Forecast.blank(1e6).durations.mean_s(lasting)
    assert durations.mean_s(lasting) > max(1e6, 50 * durations.mean_s(quick), 50 * unknown_s)
    assert history_of(spans[:100], 1e6).forecast(1e6).durations.mean_s(quick) < unknown_s / 10


def test_an_interrupted_job_is_not_taken_for_a_short_one():
    history = History()
    history.placed(need(), 0.0)
    history.left(need(), 0.0, 5.0, ended=False)
    assert not history.forecast(6.0).durations.has_seen_endings


def test_a_forecast_does_not_change_with_its_history():
    history, twin = (history_of([(need(), 0.0, 50)], 100.0) for _ in range(2))
    forecast = history.forecast(100.0)
    for _ in range(50):
        history.placed(need(), 100.0)
        history.left(need(), 100.0, 9e5, ended=True)
    assert forecast.durations.mean_s(need()) == twin.forecast(100.0).durations.mean_s(need())


def test_the_history_stays_small_and_bears_a_clock_that_goes_back():
    history = History()
    for number in range(MAX_SHAPES + 200):
        history.placed(need(1, number), 1e6 - number)
        history.left(need(1, number), 1e6 - number, 5e5, ended=True)
    assert max(len(part) for part in vars(history).values() if isinstance(part, dict)) == MAX_SHAPES
    assert history.forecast(0.0).durations.mean_s(need()) > 0
