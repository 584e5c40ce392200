"""One pool over two regions, of which the east is the cheaper."""

import pytest

from tests.simulation.controller.simulated_controller import SITE
from tests.simulation.harness import (
    EAST,
    HOUR_S,
    OTHER_SITE,
    WEST,
    Simulation,
    in_regions,
    job,
    policy_of,
    pool_policy,
)
from tidemill.core import events
from tidemill.core.jobs import explain
from tidemill.model.jobs import SavedCheckpoint
from tidemill.model.machines import Fault, MachineState
from tidemill.model.offers import SPOT
from tidemill.model.resources import GIB
from tidemill.store import ledger

PROMPTLY_S = 240  # with a boot


def simulation(**settings):
    sim = Simulation(policy_of(in_regions(pool_policy("pool", SITE, **settings))), ["c.small"])
    return sim, sim.clouds[SITE], sim.clouds[OTHER_SITE]


def region_of(sim, job_id, rank=0):
    return sim.instance_of(job_id, rank).offer.region


def problem(sim):
    return str(explain.pool_problem(sim.state, sim.state.pools["pool"]) or "")


def test_the_cheapest_region_goes_first_and_its_quota_sends_the_rest_on_under_one_cap():
    sim, east, west = simulation(max_nodes=5)
    east.quota_vcpus = 4
    sim.submit(*[job(HOUR_S, cpus=2)] * 8)
    sim.until_running(5, PROMPTLY_S)
    sim.run(600)
    assert (len(east.alive), len(west.alive)) == (2, 3)
    assert sim.finish() == {"succeeded": 8}
    idle, used = (f(sim.controller.store.database, "region") for f in (ledger.idle_costs, ledger.job_costs))
    for region, cloud in ((EAST, east), (WEST, west)):
        assert idle[region] + used[region] == pytest.approx(cloud.bill_usd(), rel=0.02)


def test_a_gang_that_one_regions_quota_cannot_hold_goes_whole_to_one_zone_of_the_other():
    sim, east, _ = simulation()
    east.quota_vcpus = 4
    sim.submit(job(600, cpus=2), job(600, cpus=2, nodes=3))
    sim.until_running(4, PROMPTLY_S)
    assert region_of(sim, "1") == EAST
    assert len({sim.instance_of("2", rank).offer.zone for rank in range(3)}) == 1
    assert region_of(sim, "2") == WEST
    assert sim.finish() == {"succeeded": 2}


def test_warm_nodes_are_kept_where_the_quota_allows():
    sim, east, west = simulation(min_nodes=2)
    east.quota_vcpus = 2
    sim.run(PROMPTLY_S)
    assert (len(east.alive), len(west.alive)) == (1, 1)


@pytest.mark.parametrize("fault", [Fault.DENIED, Fault.INVALID, Fault.THROTTLED, Fault.UNKNOWN])
def test_a_region_whose_calls_fail_is_left_out_until_it_works_again(fault):
    sim, east, _ = simulation(max_nodes=2, idle_timeout_s=0)
    east.refusing = fault
    sim.submit(job(60, cpus=2))
    sim.until_running(1, PROMPTLY_S)
    assert region_of(sim, "1") == WEST
    assert problem(sim).startswith("east is left out for now: every call fails")
    assert not sim.controller.notices  # the pool is not paused
    east.refusing = None
    sim.run(HOUR_S)
    sim.submit(job(60))
    assert sim.finish() == {"succeeded": 2}
    assert (region_of(sim, "2"), problem(sim)) == (EAST, "")


def test_the_pool_pauses_only_when_every_region_refuses():
    sim, east, west = simulation()
    east.refusing = west.refusing = Fault.DENIED
    sim.submit(job())
    sim.run(HOUR_S)
    assert "paused" in sim.reason("1")
    assert east.calls["launch"] + west.calls["launch"] < 300
    west.refusing = None
    assert sim.finish(600) == {"succeeded": 1}


def test_a_region_whose_machines_do_not_boot_is_left_out():
    sim, east, _ = simulation(boot_timeout_s=120)
    east.boot_fault_for = lambda order: "dead"
    sim.submit(job())
    assert sim.finish() == {"succeeded": 1}
    assert len(east.instances) == 1


def test_an_outage_leaves_running_jobs_alone_and_no_node_seems_gone():
    sim, east, _ = simulation(idle_timeout_s=0)
    sim.submit(job(3 * HOUR_S, cpus=2), job(3 * HOUR_S, cpus=2))
    sim.until_running(2)
    east.refusing, silent = Fault.UNKNOWN, sim.instance_of("2")
    silent.cut_off = True
    sim.controller.check_links()
    sim.run(300)
    sim.submit(job(60, cpus=2))
    sim.run(2 * HOUR_S)
    assert (sim.states(), region_of(sim, "3")) == ({"running": 2, "succeeded": 1}, WEST)
    east.refusing, silent.cut_off = None, False
    assert sim.finish() == {"succeeded": 3}
    assert len(sim.spawns) == 3


def test_an_unanswered_launch_holds_its_place_until_its_machine_must_be_off():
    sim, east, _ = simulation(max_nodes=1)
    sim.controller.lose_replies = 1
    sim.submit(job(60))
    sim.run(60, lambda: east.instances)
    east.refusing, (lost,) = Fault.UNKNOWN, east.instances.values()
    sim.until_running(1, HOUR_S)
    assert (region_of(sim, "1"), lost.state) == (WEST, MachineState.STOPPED)
    east.refusing = None
    assert sim.finish() == {"succeeded": 1}
    assert len(east.instances) == 1


def test_a_stopped_node_in_a_silent_region_gives_up_its_place():
    sim, east, _ = simulation(max_nodes=1, idle_timeout_s=0, keep_stopped_s=HOUR_S)
    sim.submit(job(60))
    sim.run(600)
    east.refusing = Fault.UNKNOWN
    sim.run(300)
    sim.submit(job(60))
    sim.until_running(1, PROMPTLY_S)
    assert region_of(sim, "2") == WEST
    assert "will be terminated when its region answers" in str(sim.state.nodes["node-1"].reason)
    east.refusing = None
    assert sim.finish() == {"succeeded": 2}


@pytest.mark.parametrize("is_slow", [False, True])
def test_a_region_without_prices_keeps_its_nodes_and_holds_up_no_job(is_slow):
    sim, east, _ = simulation()
    sim.submit(job(2 * HOUR_S, cpus=1))
    sim.until_running()
    sim.controller.offer_faults[EAST] = 600.0 if is_slow else Fault.DENIED
    sim.controller.crash(1)
    sim.run(10)
    sim.submit(job(60, cpus=2))
    sim.until_running(2, PROMPTLY_S)
    assert (region_of(sim, "2"), sim.state.nodes["node-1"].is_retiring) == (WEST, False)
    assert problem(sim).startswith("east is left out")
    sim.controller.offer_faults.clear()
    sim.run(600)
    sim.submit(*[job(60, cpus=2)] * 3)
    assert sim.finish() == {"succeeded": 5}
    assert len(east.instances) > 1 and not problem(sim)


def test_a_region_that_leaves_the_config_finishes_its_job_and_is_cleared():
    sim, east, _ = simulation(keep_stopped_s=HOUR_S)
    sim.submit(job(600, cpus=1))
    sim.until_running()
    sim.configure(policy_of(in_regions(pool_policy("pool", SITE), WEST)))
    sim.controller.crash(1)
    sim.run(10)
    sim.submit(job(60, cpus=1))
    sim.run(800)
    assert (sim.states(), region_of(sim, "2"), east.alive) == ({"succeeded": 2}, WEST, {})
    assert len(sim.spawns) == 2


@pytest.mark.parametrize("changes_region", [False, True])
def test_a_checkpoint_that_changes_region_is_charged_to_its_job(changes_region):
    sim, east, _ = simulation(market=SPOT)
    sim.submit(job(HOUR_S, resumable=True))
    sim.until_running()
    saved = SavedCheckpoint("manifest", 50 * GIB, sim.clock.now)
    sim.tell(events.CheckpointKept(sim.state.jobs["1"].slots[0].key, saved))
    east.sold_out = lambda offer: changes_region
    east.reclaim(sim.instance_of("1"), 0)
    assert sim.finish() == {"succeeded": 1}
    assert ledger.transfer_usd(sim.controller.store.database) == 1.0 * changes_region
    assert (sim.job("1").cost_usd > 1.0) == changes_region
