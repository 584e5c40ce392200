"""Faults that users of other tools have met. Each ends with the cloud's own list of machines empty."""

import pytest

from tests.simulation.cloud import UP
from tests.simulation.world import HOUR_S, World, job, policy_of
from tidemill.core.jobs.explain import warnings
from tidemill.core.money import estimates
from tidemill.model.machines import Fault, MachineState
from tidemill.model.offers import ON_DEMAND, SPOT, SPOT_FIRST

SMALL = ["c.small"]


def test_a_cap_holds_through_late_visibility_and_a_lost_reply():
    world = World(policy_of(max_nodes=4), SMALL)
    world.cloud.lag_s, world.shell.lose_replies = 30, 1
    world.submit(job(array=50))
    assert world.finish() == {"succeeded": 50}
    assert world.shell.lose_replies == 0
    assert world.peak_alive == len(world.cloud.instances) == 4


def test_a_long_total_outage_neither_forgets_a_node_nor_repeats_its_job():
    world = World(policy_of(lost_after_s=300), SMALL)
    (job_id,) = world.submit(job(5 * HOUR_S))
    world.until_running()
    world.shell.online = False
    world.shell.check_links()
    world.run(4 * HOUR_S)
    assert [node.state.value for node in world.state.nodes.values()] == ["ready"]
    at_most_usd = world.check_books() + estimates.margin(world.state).more_usd
    assert at_most_usd == pytest.approx(4 * 0.082, rel=0.02)
    assert "not answering" in world.reason(job_id)
    world.shell.online = True
    assert world.finish() == {"succeeded": 1}
    assert len(world.spawns) == 1


@pytest.mark.parametrize("lead_s", [-0.5, 0, 0.5])
def test_jobs_that_arrive_as_others_end_launch_nothing(lead_s):
    world = World(policy_of(max_nodes=200), SMALL)
    world.cloud.boot_s = (40, 40)
    world.submit(job(600, array=100))
    world.until_running(100)
    world.run(min(at for _, at in world.spawns.values()) + 600 - lead_s - world.agenda.now)
    world.submit(job(600, array=100))
    assert world.finish() == {"succeeded": 200}
    assert len(world.cloud.instances) == 50


def test_nodes_with_too_little_memory_are_few_and_released():
    world = World(types=["c.small", "c.medium", "m.medium", "c.large", "g.small", "g.large"])
    world.cloud.memory_share = 0.01
    (job_id,) = world.submit(job(gib=3))
    assert world.finish() == {"failed": 1}
    assert len(world.cloud.instances) == 3
    assert "less than the 3 GiB that the job needs" in world.job(job_id).reason


def test_with_one_type_a_job_says_that_its_memory_is_missing():
    world = World(types=SMALL)
    world.cloud.memory_share = 0.5
    (job_id,) = world.submit(job(gib=3))
    world.run(HOUR_S)
    assert (len(world.cloud.instances), world.cloud.alive) == (1, {})
    assert "memory" in world.reason(job_id)


def test_a_node_whose_setup_fails_is_replaced():
    world = World(types=SMALL)
    flaws = iter(["setup"])
    world.cloud.flaw_for = lambda _: next(flaws, "")
    world.submit(job())
    assert world.finish() == {"succeeded": 1}
    assert len(world.cloud.instances) == 2


def test_setup_that_always_fails_is_tried_a_few_times_and_shown():
    world = World(types=SMALL)
    world.cloud.flaw_for = lambda _: "setup"
    (job_id,) = world.submit(job(array=40))
    world.run(500)
    assert len(world.cloud.instances) == 20 + 1 + 1  # after the first round, one at a time
    assert "paused" in world.reason(f"{job_id}.39") and "no such package" in world.reason(f"{job_id}.39")
    assert "no such package" in world.job(f"{job_id}.0").reason
    assert "pool_paused" in [notice.kind for notice in world.shell.notices]
    assert world.finish(within_s=30 * 24 * HOUR_S) == {"failed": 40}


def test_a_node_that_never_answers_holds_nobody_up_and_is_given_up():
    world = World(policy_of(boot_timeout_s=600, idle_timeout_s=30), SMALL)
    flaws = iter(["dead"])
    world.cloud.flaw_for = lambda _: next(flaws, "")
    world.submit(job(60, cpus=2, array=3))
    world.run(300)
    assert world.states() == {"succeeded": 3}
    assert list(world.cloud.alive) == ["i-1"]
    world.finish(within_s=500)


def test_sold_out_offers_fall_back_at_once_and_recover_unaided():
    world = World(policy_of(market=SPOT_FIRST, idle_timeout_s=0), ["c.small", "c.medium"])
    for sold_out, expected in [
        (lambda offer: offer.zone == "a", ("c.small", SPOT, "b")),
        (lambda offer: offer.instance_type == "c.small", ("c.medium", SPOT, "a")),
        (lambda offer: offer.market == SPOT, ("c.small", ON_DEMAND, "a")),
    ]:
        world.cloud.sold_out, asked_at = sold_out, world.agenda.now
        (job_id,) = world.submit(job(600))
        world.finish()
        offer = world.instance_of(job_id).offer
        assert (offer.instance_type, offer.market, offer.zone) == expected
        assert world.started_at(job_id) - asked_at < 80
    world.cloud.sold_out = lambda offer: True
    (job_id,) = world.submit(job())
    world.run(600)
    assert "InsufficientInstanceCapacity" in world.reason(job_id)
    world.cloud.sold_out = lambda offer: False
    assert world.finish(within_s=600) == {"succeeded": 4}
    assert world.cloud.over_the_bucket == 0


@pytest.mark.parametrize("is_named", [True, False])
def test_a_quota_is_used_whole_named_and_outgrown(is_named):
    world = World(policy_of(max_nodes=100), ["c.small", "c.medium", "c.large", "g.large"])
    world.cloud.quota_vcpus, world.cloud.quota_is_named = 30, is_named
    large, array = world.submit(job(cpus=32, gpus=1), job(HOUR_S, array=96))
    world.run(400)
    assert world.states()["running"] == 30
    assert "vCPU quota" in world.reason(f"{array}.95") and "vCPU quota" in world.reason(large)
    assert world.cloud.calls["launch"] < 150
    world.cloud.quota_vcpus = 200
    world.until_running(97, within_s=200)
    assert world.finish() == {"succeeded": 97}


def test_throttling_of_every_call_fails_no_job_and_forgets_no_node():
    world = World(policy_of(max_nodes=300, idle_timeout_s=30), SMALL, thorough=False)
    world.submit(job(200, cpus=2, array=200))
    world.until_running(200)
    world.cloud.refusing, before = Fault.THROTTLED, world.cloud.calls.total()
    world.submit(job(cpus=2, array=20))
    world.run(300)
    assert world.cloud.calls.total() - before < 70
    assert len({node.instance_id for node in world.state.nodes.values()} - {""}) == 200
    world.cloud.refusing = None
    assert world.finish() == {"succeeded": 220}


@pytest.mark.parametrize("notice_s", [120, 0])
def test_a_reclaimed_job_reruns_without_using_a_retry(notice_s):
    world = World(policy_of(market=SPOT), SMALL)
    (job_id,) = world.submit(job(HOUR_S))
    world.until_running()
    first = world.instance_of(job_id)
    world.cloud.reclaim(first, notice_s)
    assert world.run(200, lambda: len(world.spawns) == 2)
    assert world.instance_of(job_id).offer.zone != first.offer.zone
    assert world.finish() == {"succeeded": 1}
    assert [row.outcome for row in world.shell.store.history.attempts(1, 0)] == ["interrupted", "exited"]


@pytest.mark.parametrize("keep_stopped_s", [0, 600])
def test_no_job_starts_on_a_node_that_is_leaving(keep_stopped_s):
    world = World(policy_of(idle_timeout_s=60, keep_stopped_s=keep_stopped_s), SMALL)
    for number in range(20):
        (job_id,) = world.submit(job(5))
        world.run(HOUR_S, lambda: not world.state.jobs)
        world.run(59.5 + number / 20)
        assert world.job(job_id).attempts == 1
    assert world.finish() == {"succeeded": 20}


def test_two_whole_node_jobs_and_one_stopping_node():
    world = World(policy_of(idle_timeout_s=10, keep_stopped_s=600), SMALL)
    world.cloud.shutdown_s = (40, 40)
    world.submit(job(5))
    world.run(HOUR_S, lambda: any(each.state is MachineState.STOPPING for each in world.cloud.alive.values()))
    (array,) = world.submit(job(600, cpus=2, array=2))
    assert world.finish() == {"succeeded": 3}
    assert {world.instance_of(f"{array}.{member}").id for member in (0, 1)} == {"i-2", "i-3"}
    assert world.cloud.calls["start while stopping"] == 0


def test_with_expired_credentials_jobs_finish_and_idle_nodes_power_off():
    world = World(policy_of(idle_timeout_s=60), SMALL)
    world.submit(job(600))
    world.until_running()
    world.cloud.refusing = Fault.DENIED
    world.run(HOUR_S)
    assert world.states() == {"succeeded": 1}
    assert not any(each.state in UP for each in world.cloud.alive.values())
    assert "denied" in warnings(world.state)[0]
    world.cloud.refusing = None
    world.finish(within_s=200)
