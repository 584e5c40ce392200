"""Nodes: reuse, retirement, sleep, and the pace of calls."""

import dataclasses

import pytest

from tests.simulation.shell import SITE
from tests.simulation.world import HOUR_S, World, job, offers_of, policy_of
from tidemill.core import events
from tidemill.model.machines import LaunchOrder, MachineState
from tidemill.model.offers import SPOT
from tidemill.model.policy import PoolPolicy

SMALL = ["c.small"]


def states_of(world):
    return sorted(each.state.value for each in world.cloud.alive.values())


def test_three_jobs_start_three_machines_however_slow_the_boot():
    world = World(types=SMALL)
    world.cloud.boot_s = (400, 500)
    for _ in range(3):
        world.submit(job(600, cpus=2))
        world.run(20)
    world.shell.crash(down_s=5)
    assert world.finish() == {"succeeded": 3}
    assert len(world.cloud.instances) == 3


def test_a_stopped_node_is_resumed_until_it_expires_or_its_settings_change():
    world = World(policy_of(idle_timeout_s=60, keep_stopped_s=1000), SMALL)
    for _ in range(2):
        world.submit(job())
        world.run(600)
        assert (states_of(world), len(world.cloud.instances)) == (["stopped"], 1)
    world.configure(policy_of(idle_timeout_s=60, keep_stopped_s=1000, config_hash="new image"))
    world.submit(job())
    world.run(600)
    assert (list(world.cloud.alive), states_of(world)) == (["i-2"], ["stopped"])
    world.finish(within_s=1000)


def test_a_running_node_drains_when_its_settings_change():
    world = World(types=SMALL)
    (first,) = world.submit(job(600))
    world.until_running()
    world.configure(policy_of(config_hash="new image"))
    (second,) = world.submit(job())
    assert world.finish() == {"succeeded": 2}
    assert world.instance_of(first) is not world.instance_of(second)


def test_a_stopped_node_of_the_wrong_type_makes_room():
    world = World(policy_of(max_nodes=1, idle_timeout_s=10, keep_stopped_s=10 * HOUR_S))
    world.submit(job())
    world.run(600)
    world.submit(job(gpus=1))
    world.until_running(within_s=200)


def test_min_nodes_stay_and_are_replaced():
    world = World(policy_of(min_nodes=2, market=SPOT))
    world.run(2 * HOUR_S)
    assert [each.offer.instance_type for each in world.cloud.instances.values()] == ["c.small"] * 2
    world.cloud.reclaim(world.cloud.alive["i-1"], 0)
    world.submit(job(gpus=1))
    world.run(2 * HOUR_S)
    assert [each.offer.instance_type for each in world.cloud.alive.values()] == ["c.small"] * 2


@pytest.mark.parametrize("away", ["sleep", "crash"])
def test_a_node_that_stopped_itself_is_resumed_for_its_results(away):
    world = World(policy_of(keep_stopped_s=0), SMALL)
    (job_id,) = world.submit(job(HOUR_S))
    world.until_running()
    getattr(world.shell, away)(20 * HOUR_S)
    world.configure(policy_of(keep_stopped_s=0, config_hash="changed meanwhile"))
    world.run(19 * HOUR_S)
    assert states_of(world) == ["stopped"]
    assert world.finish() == {"succeeded": 1}
    assert world.job(job_id).attempts == 1
    assert world.check_books() == pytest.approx(world.cloud.bill_usd(), rel=0.02)


def test_results_wait_out_a_sold_out_restart():
    world = World(types=SMALL)
    world.submit(job(600))
    world.until_running()
    world.shell.crash(down_s=HOUR_S)
    world.cloud.sold_out = lambda offer: True
    world.run(6 * HOUR_S)
    world.cloud.sold_out = lambda offer: False
    assert (world.finish(), len(world.spawns)) == ({"succeeded": 1}, 1)


@pytest.mark.parametrize(("silent", "survives"), [(1, False), (4, True)])
def test_one_silent_node_is_lost_but_many_make_the_controller_doubt_itself(silent, survives):
    world = World(policy_of(lost_after_s=600), SMALL)
    world.submit(job(2 * HOUR_S, cpus=2, array=4))
    world.until_running(4)
    victims = list(world.cloud.alive.values())[:silent]
    for each in victims:
        each.cut_off = each.was_troubled = True
    world.shell.check_links()
    world.run(HOUR_S)
    assert all((each.state is MachineState.RUNNING) == survives for each in victims)
    for each in victims:
        each.cut_off = False
    assert world.finish() == {"succeeded": 4}
    assert len(world.spawns) == (4 if survives else 5)


def test_an_orphan_is_terminated_after_a_grace_period():
    world = World(types=SMALL)
    world.submit(job(HOUR_S))
    world.planted.add("lost")
    orphan = world.cloud.plant(LaunchOrder("lost", "", "", "pool", offers_of()[0], 1, 1, ""))
    world.run(50)
    assert orphan.state is MachineState.RUNNING
    world.run(200)
    assert orphan.state is MachineState.TERMINATED
    assert world.finish() == {"succeeded": 1}


def test_an_agent_of_another_version_finishes_its_job_and_is_replaced():
    world = World(types=SMALL)
    (first,) = world.submit(job(600))
    world.until_running()
    world.instance_of(first).agent.protocol_version = 0
    world.shell.crash(down_s=1)
    world.run(10)
    (second,) = world.submit(job())
    assert world.finish() == {"succeeded": 2}
    assert world.instance_of(first) is not world.instance_of(second)
    assert len(world.spawns) == 2


def test_a_hundred_nodes_take_few_calls_even_with_slow_machines():
    world = World(policy_of(max_nodes=100, idle_timeout_s=60), SMALL)
    world.submit(job(60, cpus=2, array=100))
    assert world.finish() == {"succeeded": 100}
    assert world.cloud.calls.total() <= 20, world.cloud.calls


def test_a_thousand_nodes_stay_within_the_token_buckets():
    world = World(policy_of(max_nodes=1000, idle_timeout_s=0), SMALL, thorough=False)
    for _ in range(100):
        world.submit(job(world.agenda.random.uniform(300, 600), nodes=10, cpus=2))
        world.run(0.05)
    assert world.finish() == {"succeeded": 100}
    assert (len(world.cloud.instances), world.cloud.over_the_bucket) == (1000, 0)


def test_a_hold_keeps_its_machines_stopped_until_it_is_released():
    world = World(types=SMALL)
    (first,) = world.submit(job(hold="lab", nodes=2, idle_expiry_s=600))
    world.until_running(2)
    (other,) = world.submit(job())
    world.run(10 * HOUR_S)
    assert states_of(world) == ["stopped", "stopped"]
    (second,) = world.submit(job(hold="lab", nodes=2))
    world.until_running(2)
    held = [world.instance_of(first, rank) for rank in (0, 1)]
    assert [world.instance_of(second, rank) for rank in (0, 1)] == held
    assert world.instance_of(other) not in held
    world.tell(events.HoldReleased("lab"))
    world.finish(within_s=200)


def test_a_derived_pool_shares_its_bases_cap():
    base = PoolPolicy("pool", SITE, max_nodes=2, idle_timeout_s=HOUR_S)
    policy = policy_of(base, dataclasses.replace(base, name="variant", base="pool"))
    world = World(dataclasses.replace(policy, queues={"default": ("pool",)}), SMALL)
    world.submit(job(cpus=2, array=2), job(cpus=2, array=2, pool="variant"))
    world.run(1000)
    assert (world.states(), world.peak_alive) == ({"succeeded": 4}, 2)


def test_a_node_that_fell_idle_during_a_sleep_is_stopped_for_reuse():
    world = World(policy_of(idle_timeout_s=300, keep_stopped_s=HOUR_S), SMALL)
    world.submit(job())
    world.run(200)
    world.shell.sleep(400)
    world.run(600)
    assert states_of(world) == ["stopped"]


def test_a_job_reruns_at_last_if_its_machine_never_finishes_stopping():
    world = World(types=SMALL)
    (stuck,) = world.submit(job(HOUR_S))
    world.until_running()
    world.cloud.shutdown_s = (1e9, 1e9)
    world.cloud.power_off(world.instance_of(stuck))
    world.cloud.shutdown_s = (10, 40)
    world.instance_of(stuck).agent.lose_power()
    world.instance_of(stuck).was_troubled = True
    assert world.finish() == {"succeeded": 1}


def test_a_stale_listing_never_stops_a_resumed_node_that_is_at_work():
    world = World(policy_of(idle_timeout_s=10, keep_stopped_s=HOUR_S), SMALL)
    world.submit(job(5))
    world.run(600)
    (job_id,) = world.submit(job(HOUR_S))
    world.until_running()
    world.cloud.lag_s = 280
    world.run(200)
    world.cloud.lag_s = 0
    assert world.finish() == {"succeeded": 2}
    assert world.job(job_id).attempts == 1
