"""Nodes: reuse, retirement, sleep, and the pace of calls."""

import dataclasses

import pytest

from tests.simulation.controller.simulated_controller import SITE
from tests.simulation.harness import HOUR_S, Simulation, job, offers_of, policy_of, pool_policy
from tidemill.core import events
from tidemill.model.machines import LaunchOrder, MachineState
from tidemill.model.offers import SPOT

SMALL = ["c.small"]


def states_of(sim):
    return sorted(each.state.value for each in sim.cloud.alive.values())


def test_three_jobs_start_three_machines_however_slow_the_boot():
    sim = Simulation(types=SMALL)
    sim.cloud.boot_s = (400, 500)
    for _ in range(3):
        sim.submit(job(600, cpus=2))
        sim.run(20)
    sim.controller.crash(down_s=5)
    assert sim.finish() == {"succeeded": 3}
    assert len(sim.cloud.instances) == 3


def test_a_stopped_node_is_resumed_until_it_expires_or_its_settings_change():
    sim = Simulation(policy_of(idle_timeout_s=60, keep_stopped_s=1000), SMALL)
    for _ in range(2):
        sim.submit(job())
        sim.run(600)
        assert (states_of(sim), len(sim.cloud.instances)) == (["stopped"], 1)
    sim.configure(policy_of(idle_timeout_s=60, keep_stopped_s=1000, config_hash="new image"))
    sim.submit(job())
    sim.run(600)
    assert (list(sim.cloud.alive), states_of(sim)) == (["i-2"], ["stopped"])
    sim.finish(within_s=1000)


def test_a_running_node_drains_when_its_settings_change():
    sim = Simulation(types=SMALL)
    (first,) = sim.submit(job(600))
    sim.until_running()
    sim.configure(policy_of(config_hash="new image"))
    (second,) = sim.submit(job())
    assert sim.finish() == {"succeeded": 2}
    assert sim.instance_of(first) is not sim.instance_of(second)


@pytest.mark.parametrize(
    ("market", "before", "after", "is_drained"),
    [
        ("spot", 1.0, 0.5, True),
        ("spot", None, 0.5, True),
        ("spot", 0.5, 0.5, False),
        ("spot", 0.5, 1.0, False),
        ("spot", 0.5, None, False),
        ("on-demand", 1.0, 0.5, False),
    ],
)
def test_a_spot_node_whose_price_could_pass_a_new_max_price_drains(market, before, after, is_drained):
    sim = Simulation(policy_of(market=market, max_price=before), SMALL)
    (first,) = sim.submit(job(600))
    sim.until_running()
    sim.controller.crash(down_s=5)
    sim.run(30)
    sim.configure(policy_of(market=market, max_price=after))
    (second,) = sim.submit(job())
    assert sim.finish() == {"succeeded": 2}
    assert (sim.instance_of(first) is not sim.instance_of(second)) == is_drained


def test_a_stopped_node_of_the_wrong_type_makes_room():
    sim = Simulation(policy_of(max_nodes=1, idle_timeout_s=10, keep_stopped_s=10 * HOUR_S))
    sim.submit(job())
    sim.run(600)
    sim.submit(job(gpus=1))
    sim.until_running(within_s=200)


def test_min_nodes_stay_and_are_replaced():
    sim = Simulation(policy_of(min_nodes=2, market=SPOT))
    sim.run(2 * HOUR_S)
    assert [each.offer.instance_type for each in sim.cloud.instances.values()] == ["c.small"] * 2
    sim.cloud.reclaim(sim.cloud.alive["i-1"], 0)
    sim.submit(job(gpus=1))
    sim.run(2 * HOUR_S)
    assert [each.offer.instance_type for each in sim.cloud.alive.values()] == ["c.small"] * 2


@pytest.mark.parametrize("away", ["sleep", "crash"])
def test_a_node_that_stopped_itself_is_resumed_for_its_results(away):
    sim = Simulation(policy_of(keep_stopped_s=0), SMALL)
    (job_id,) = sim.submit(job(HOUR_S))
    sim.until_running()
    getattr(sim.controller, away)(20 * HOUR_S)
    sim.configure(policy_of(keep_stopped_s=0, config_hash="changed meanwhile"))
    sim.run(19 * HOUR_S)
    assert states_of(sim) == ["stopped"]
    assert sim.finish() == {"succeeded": 1}
    assert sim.job(job_id).attempts == 1
    assert sim.check_ledger() == pytest.approx(sim.cloud.bill_usd(), rel=0.02)


def test_results_wait_out_a_sold_out_restart():
    sim = Simulation(types=SMALL)
    sim.submit(job(600))
    sim.until_running()
    sim.controller.crash(down_s=HOUR_S)
    sim.cloud.sold_out = lambda offer: True
    sim.run(6 * HOUR_S)
    sim.cloud.sold_out = lambda offer: False
    assert (sim.finish(), len(sim.spawns)) == ({"succeeded": 1}, 1)


@pytest.mark.parametrize(("silent", "survives"), [(1, False), (4, True)])
def test_one_silent_node_is_lost_but_many_make_the_controller_doubt_itself(silent, survives):
    sim = Simulation(policy_of(lost_after_s=600), SMALL)
    sim.submit(job(2 * HOUR_S, cpus=2, array=4))
    sim.until_running(4)
    victims = list(sim.cloud.alive.values())[:silent]
    for each in victims:
        each.cut_off = each.was_cut_off_for_long = True
    sim.controller.check_links()
    sim.run(HOUR_S)
    assert all((each.state is MachineState.RUNNING) == survives for each in victims)
    for each in victims:
        each.cut_off = False
    assert sim.finish() == {"succeeded": 4}
    assert len(sim.spawns) == (4 if survives else 5)


def test_an_orphan_is_terminated_after_a_grace_period():
    sim = Simulation(types=SMALL)
    sim.submit(job(HOUR_S))
    sim.orphan_launches.add("lost")
    orphan = sim.cloud.add_instance(LaunchOrder("lost", "", "", "pool", offers_of()[0], 1, 1, ""))
    sim.run(50)
    assert orphan.state is MachineState.RUNNING
    sim.run(200)
    assert orphan.state is MachineState.TERMINATED
    assert sim.finish() == {"succeeded": 1}


def test_an_agent_of_another_version_finishes_its_job_and_is_replaced():
    sim = Simulation(types=SMALL)
    (first,) = sim.submit(job(600))
    sim.until_running()
    sim.instance_of(first).agent.protocol_version = 0
    sim.controller.crash(down_s=1)
    sim.run(10)
    (second,) = sim.submit(job())
    assert sim.finish() == {"succeeded": 2}
    assert sim.instance_of(first) is not sim.instance_of(second)
    assert len(sim.spawns) == 2


def test_a_hundred_nodes_take_few_calls_even_with_slow_machines():
    sim = Simulation(policy_of(max_nodes=100, idle_timeout_s=60), SMALL)
    sim.submit(job(60, cpus=2, array=100))
    assert sim.finish() == {"succeeded": 100}
    assert sim.cloud.calls.total() <= 20, sim.cloud.calls


def test_a_thousand_nodes_stay_within_the_token_buckets():
    sim = Simulation(policy_of(max_nodes=1000, idle_timeout_s=0), SMALL, checks_whole_fleet=False)
    for _ in range(100):
        sim.submit(job(sim.clock.random.uniform(300, 600), nodes=10, cpus=2))
        sim.run(0.05)
    assert sim.finish() == {"succeeded": 100}
    assert (len(sim.cloud.instances), sim.cloud.over_the_bucket) == (1000, 0)


def test_a_hold_keeps_its_machines_stopped_until_it_is_released():
    sim = Simulation(types=SMALL)
    (first,) = sim.submit(job(hold="lab", nodes=2, idle_expiry_s=600))
    sim.until_running(2)
    (other,) = sim.submit(job())
    sim.run(10 * HOUR_S)
    assert states_of(sim) == ["stopped", "stopped"]
    (second,) = sim.submit(job(hold="lab", nodes=2))
    sim.until_running(2)
    held = [sim.instance_of(first, rank) for rank in (0, 1)]
    assert [sim.instance_of(second, rank) for rank in (0, 1)] == held
    assert sim.instance_of(other) not in held
    sim.tell(events.HoldReleased("lab"))
    sim.finish(within_s=200)


def test_a_derived_pool_shares_its_bases_cap():
    base = pool_policy("pool", SITE, max_nodes=2, idle_timeout_s=HOUR_S)
    policy = policy_of(base, dataclasses.replace(base, name="variant", base="pool"))
    sim = Simulation(dataclasses.replace(policy, queues={"default": ("pool",)}), SMALL)
    sim.submit(job(cpus=2, array=2), job(cpus=2, array=2, pool="variant"))
    sim.run(1000)
    assert (sim.states(), sim.peak_alive) == ({"succeeded": 4}, 2)


def test_a_node_that_fell_idle_during_a_sleep_is_stopped_for_reuse():
    sim = Simulation(policy_of(idle_timeout_s=300, keep_stopped_s=HOUR_S), SMALL)
    sim.submit(job())
    sim.run(200)
    sim.controller.sleep(400)
    sim.run(600)
    assert states_of(sim) == ["stopped"]


def test_a_job_reruns_at_last_if_its_machine_never_finishes_stopping():
    sim = Simulation(types=SMALL)
    (stuck,) = sim.submit(job(HOUR_S))
    sim.until_running()
    sim.cloud.shutdown_s = (1e9, 1e9)
    sim.cloud.power_off(sim.instance_of(stuck))
    sim.cloud.shutdown_s = (10, 40)
    sim.instance_of(stuck).agent.lose_power()
    sim.instance_of(stuck).was_cut_off_for_long = True
    assert sim.finish() == {"succeeded": 1}


def test_a_stale_listing_never_stops_a_resumed_node_that_is_at_work():
    sim = Simulation(policy_of(idle_timeout_s=10, keep_stopped_s=HOUR_S), SMALL)
    sim.submit(job(5))
    sim.run(600)
    (job_id,) = sim.submit(job(HOUR_S))
    sim.until_running()
    sim.cloud.lag_s = 280
    sim.run(200)
    sim.cloud.lag_s = 0
    assert sim.finish() == {"succeeded": 2}
    assert sim.job(job_id).attempts == 1
