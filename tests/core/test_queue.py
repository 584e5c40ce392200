"""Who goes first, and what follows from how a job ends."""

import pytest

from tests.simulation.controller.simulated_controller import SITE
from tests.simulation.harness import HOUR_S, Simulation, job, policy_of, pool_policy
from tidemill.core import events
from tidemill.core.jobs import attempts
from tidemill.model.jobs import AttemptKey
from tidemill.model.offers import SPOT
from tidemill.model.policy import Budget, Limits


def one_node():
    return Simulation(policy_of(max_nodes=1), ["c.medium"])


def test_higher_priority_goes_first_and_then_the_oldest():
    sim = one_node()
    ids = [sim.submit(job(cpus=4, gib=1 + n % 2, priority=p))[0] for n, p in enumerate([0, 0, 5, 0, 9, 5])]
    sim.finish()
    assert sorted(ids, key=sim.started_at) == ["5", "3", "6", "1", "2", "4"]


def test_an_urgent_job_takes_the_place_that_was_reserved_during_a_boot():
    sim = one_node()
    (early,) = sim.submit(job(cpus=4))
    sim.run(15)
    (urgent,) = sim.submit(job(cpus=4, priority=1))
    sim.finish()
    assert sim.started_at(urgent) < sim.started_at(early)


def test_small_jobs_fill_gaps_but_never_starve_a_large_one():
    sim = one_node()
    (long,) = sim.submit(job(1000, cpus=2))
    sim.until_running()
    large, small = sim.submit(job(cpus=4), job(70, array=100))
    sim.finish()
    assert sim.started_at(f"{small}.0") - sim.started_at(long) < 5
    assert sim.started_at(large) - sim.started_at(long) < 1000 + 70 + 5


@pytest.mark.parametrize("blocked", [job(nodes=3, cpus=2), job(cpus=16), job(exclusive=True)], ids=str)
def test_a_stream_of_small_jobs_at_the_cap_starves_nothing(blocked):
    sim = Simulation(policy_of(max_nodes=3), ["c.small", "c.large"])
    for number in range(6):
        sim.submit(job(300 + 17 * number))
        sim.run(15)
    sim.until_running(6)
    asked_at = sim.clock.now
    job_id, _ = sim.submit(blocked, job(97, array=3000))
    assert sim.run(HOUR_S, lambda: any(key.job_id == job_id for key in sim.spawns))
    assert sim.clock.now - asked_at < 400 + 97 + 150


def test_pools_are_used_in_order_each_up_to_its_cap():
    sim = Simulation(
        policy_of(pool_policy("first", SITE, max_nodes=1), pool_policy("second", SITE)), ["c.small"]
    )
    (array,) = sim.submit(job(600, cpus=2, array=3))
    sim.finish()
    assert [sim.instance_of(f"{array}.{n}").pool for n in range(3)] == ["first", "second", "second"]


def test_a_gang_starts_together_in_one_zone_and_ends_together():
    sim = Simulation(policy_of(market=SPOT), ["c.small"])
    sim.cloud.sold_out = lambda offer: offer.zone == "a"
    (gang,) = sim.submit(job(HOUR_S, nodes=3))
    sim.until_running(3)
    times = [at for _, at in sim.spawns.values()]
    assert max(times) - min(times) < 1
    assert {sim.instance_of(gang, rank).offer.zone for rank in range(3)} == {"b"}
    sim.instance_of(gang, 2).agent.end(AttemptKey(gang, 1, 2), "exited", 7)
    assert sim.finish(within_s=600) == {"failed": 1}
    assert (sim.job(gang).exit_code, str(sim.job(gang).reason)) == (7, "rank 2: it exited with code 7")


def test_a_gang_whose_peer_fails_first_on_a_lost_node_uses_no_retry():
    sim = Simulation(policy_of(market=SPOT), ["c.small"])
    (gang,) = sim.submit(job(600, nodes=2))
    sim.until_running(2)
    sim.cloud.reclaim(sim.instance_of(gang, 1), 0)
    sim.instance_of(gang, 0).agent.end(AttemptKey(gang, 1, 0), "exited", 1)
    assert sim.finish() == {"succeeded": 1}


def test_interruptions_are_capped_and_never_a_success():
    sim = Simulation(policy_of(market=SPOT), ["c.small"])
    (job_id,) = sim.submit(job(HOUR_S))
    for count in range(1, attempts.MAX_INTERRUPTIONS + 2):
        assert sim.run(HOUR_S, lambda count=count: len(sim.spawns) == count)
        sim.cloud.reclaim(sim.instance_of(job_id), 120)
    assert sim.finish() == {"failed": 1}
    assert sim.job(job_id).exit_code == 125


def test_a_failure_cancels_a_very_deep_pipeline():
    sim = one_node()
    chain = [job(after=(str(number),)) for number in range(1, 3000)]
    sim.submit(job(code=1), *chain, job(after_any=("3000",)))
    assert sim.finish() == {"failed": 1, "cancelled": 2999, "succeeded": 1}
    assert str(sim.job("2").reason) == "job 1, which it comes after, failed"


def test_a_queue_timeout_does_not_count_the_wait_for_other_jobs():
    sim = one_node()
    ids = sim.submit(job(1000, cpus=4), job(queue_timeout_s=100, after=("1",)), job(queue_timeout_s=100))
    sim.finish()
    assert [sim.job(job_id).exit_code for job_id in ids] == [0, 0, 124]


def test_an_engine_job_grows_and_outlives_its_workers():
    sim = Simulation(types=["c.small"])
    (job_id,) = sim.submit(job(HOUR_S, cpus=2, nodes=2, max_nodes=3, engine="ray"))
    sim.until_running(2)
    sim.tell(events.ScaleAsked(AttemptKey(job_id, 1, 0), 50))
    sim.run(200)
    assert sorted(key.rank for key in sim.spawns) == [0, 1, 2]
    sim.instance_of(job_id, 1).agent.end(AttemptKey(job_id, 1, 1), "out-of-memory", 137)
    sim.run(200)
    sim.instance_of(job_id, 2).agent.end(AttemptKey(job_id, 1, 2), "exited", 0)
    assert sim.finish() == {"succeeded": 1}
    assert sorted(key.rank for key in sim.spawns) == [0, 1, 2, 3]


@pytest.mark.parametrize("max_nodes", [2, 4])
def test_a_gang_is_not_starved_by_its_nodes_idling_out_one_by_one(max_nodes):
    sim = Simulation(policy_of(max_nodes=max_nodes, idle_timeout_s=0), ["c.medium"])
    for number in range(max_nodes):
        sim.submit(job(600 + 150 * number, cpus=4))
    sim.until_running(max_nodes)
    gang, _ = sim.submit(job(nodes=2, cpus=4), job(600, cpus=4, array=500))
    assert sim.run(3 * 600 + 300, lambda: gang in sim.running)


def test_a_users_small_jobs_do_not_keep_their_hourly_budget_from_a_large_one():
    sim = Simulation(policy_of(budget=Budget(per_user=Limits(hourly_usd=0.7))), ["c.medium", "c.large"])
    for number in range(4):
        sim.submit(job(600 + 150 * number, cpus=4, instance_type="c.medium"))
    sim.until_running(4)
    large, _ = sim.submit(job(cpus=12), job(600, cpus=4, array=500, instance_type="c.medium"))
    assert sim.run(3 * 600 + 300, lambda: large in sim.running)
