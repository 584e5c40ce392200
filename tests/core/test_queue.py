"""Who goes first, and what follows from how a job ends."""

import pytest

from tests.simulation.shell import SITE
from tests.simulation.world import HOUR_S, World, job, policy_of
from tidemill.core import events
from tidemill.core.jobs import attempts
from tidemill.model.jobs import AttemptKey
from tidemill.model.offers import SPOT
from tidemill.model.policy import Budget, Limits, PoolPolicy
from tidemill.protocol.messages import Key


def one_node():
    return World(policy_of(max_nodes=1), ["c.medium"])


def test_higher_priority_goes_first_and_then_the_oldest():
    world = one_node()
    ids = [world.submit(job(cpus=4, gib=1 + n % 2, priority=p))[0] for n, p in enumerate([0, 0, 5, 0, 9, 5])]
    world.finish()
    assert sorted(ids, key=world.started_at) == ["5", "3", "6", "1", "2", "4"]


def test_an_urgent_job_takes_the_place_that_was_reserved_during_a_boot():
    world = one_node()
    (early,) = world.submit(job(cpus=4))
    world.run(15)
    (urgent,) = world.submit(job(cpus=4, priority=1))
    world.finish()
    assert world.started_at(urgent) < world.started_at(early)


def test_small_jobs_fill_gaps_but_never_starve_a_large_one():
    world = one_node()
    (long,) = world.submit(job(1000, cpus=2))
    world.until_running()
    large, small = world.submit(job(cpus=4), job(70, array=100))
    world.finish()
    assert world.started_at(f"{small}.0") - world.started_at(long) < 5
    assert world.started_at(large) - world.started_at(long) < 1000 + 70 + 5


@pytest.mark.parametrize("blocked", [job(nodes=3, cpus=2), job(cpus=16), job(exclusive=True)], ids=str)
def test_a_stream_of_small_jobs_at_the_cap_starves_nothing(blocked):
    world = World(policy_of(max_nodes=3), ["c.small", "c.large"])
    for number in range(6):
        world.submit(job(300 + 17 * number))
        world.run(15)
    world.until_running(6)
    asked_at = world.agenda.now
    job_id, _ = world.submit(blocked, job(97, array=3000))
    assert world.run(HOUR_S, lambda: any(key.job_id == job_id for key in world.spawns))
    assert world.agenda.now - asked_at < 400 + 97 + 150


def test_pools_are_used_in_order_each_up_to_its_cap():
    world = World(policy_of(PoolPolicy("first", SITE, max_nodes=1), PoolPolicy("second", SITE)), ["c.small"])
    (array,) = world.submit(job(600, cpus=2, array=3))
    world.finish()
    assert [world.instance_of(f"{array}.{n}").pool for n in range(3)] == ["first", "second", "second"]


def test_a_gang_starts_together_in_one_zone_and_ends_together():
    world = World(policy_of(market=SPOT), ["c.small"])
    world.cloud.sold_out = lambda offer: offer.zone == "a"
    (gang,) = world.submit(job(HOUR_S, nodes=3))
    world.until_running(3)
    times = [at for _, at in world.spawns.values()]
    assert max(times) - min(times) < 1
    assert {world.instance_of(gang, rank).offer.zone for rank in range(3)} == {"b"}
    world.instance_of(gang, 2).agent.end(Key(gang, 1, 2), "exited", 7)
    assert world.finish(within_s=600) == {"failed": 1}
    assert (world.job(gang).exit_code, world.job(gang).reason) == (7, "rank 2: it exited with code 7")


def test_a_gang_whose_peer_fails_first_on_a_lost_node_uses_no_retry():
    world = World(policy_of(market=SPOT), ["c.small"])
    (gang,) = world.submit(job(600, nodes=2))
    world.until_running(2)
    world.cloud.reclaim(world.instance_of(gang, 1), 0)
    world.instance_of(gang, 0).agent.end(Key(gang, 1, 0), "exited", 1)
    assert world.finish() == {"succeeded": 1}


def test_interruptions_are_capped_and_never_a_success():
    world = World(policy_of(market=SPOT), ["c.small"])
    (job_id,) = world.submit(job(HOUR_S))
    for count in range(1, attempts.MAX_INTERRUPTIONS + 2):
        assert world.run(HOUR_S, lambda count=count: len(world.spawns) == count)
        world.cloud.reclaim(world.instance_of(job_id), 120)
    assert world.finish() == {"failed": 1}
    assert world.job(job_id).exit_code == 125


def test_a_failure_cancels_a_very_deep_pipeline():
    world = one_node()
    chain = [job(after=(str(number),)) for number in range(1, 3000)]
    world.submit(job(code=1), *chain, job(after_any=("3000",)))
    assert world.finish() == {"failed": 1, "cancelled": 2999, "succeeded": 1}
    assert world.job("2").reason == "job 1, which it comes after, failed"


def test_a_queue_timeout_does_not_count_the_wait_for_other_jobs():
    world = one_node()
    ids = world.submit(job(1000, cpus=4), job(queue_timeout_s=100, after=("1",)), job(queue_timeout_s=100))
    world.finish()
    assert [world.job(job_id).exit_code for job_id in ids] == [0, 0, 124]


def test_an_engine_job_grows_and_outlives_its_workers():
    world = World(types=["c.small"])
    (job_id,) = world.submit(job(HOUR_S, cpus=2, nodes=2, max_nodes=3, engine="ray"))
    world.until_running(2)
    world.tell(events.ScaleAsked(AttemptKey(job_id, 1, 0), 50))
    world.run(200)
    assert sorted(key.rank for key in world.spawns) == [0, 1, 2]
    world.instance_of(job_id, 1).agent.end(Key(job_id, 1, 1), "out-of-memory", 137)
    world.run(200)
    world.instance_of(job_id, 2).agent.end(Key(job_id, 1, 2), "exited", 0)
    assert world.finish() == {"succeeded": 1}
    assert sorted(key.rank for key in world.spawns) == [0, 1, 2, 3]


@pytest.mark.parametrize("max_nodes", [2, 4])
def test_a_gang_is_not_starved_by_its_nodes_idling_out_one_by_one(max_nodes):
    world = World(policy_of(max_nodes=max_nodes, idle_timeout_s=0), ["c.medium"])
    for number in range(max_nodes):
        world.submit(job(600 + 150 * number, cpus=4))
    world.until_running(max_nodes)
    gang, _ = world.submit(job(nodes=2, cpus=4), job(600, cpus=4, array=500))
    assert world.run(3 * 600 + 300, lambda: gang in world.running)


def test_a_users_small_jobs_do_not_keep_their_hourly_budget_from_a_large_one():
    world = World(policy_of(budget=Budget(per_user=Limits(hourly_usd=0.7))), ["c.medium", "c.large"])
    for number in range(4):
        world.submit(job(600 + 150 * number, cpus=4, instance_type="c.medium"))
    world.until_running(4)
    large, _ = world.submit(job(cpus=12), job(600, cpus=4, array=500, instance_type="c.medium"))
    assert world.run(3 * 600 + 300, lambda: large in world.running)
