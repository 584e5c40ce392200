"""Faults that users of other tools have met. Each ends with the cloud's own list of machines empty."""

import pytest

from tests.simulation.harness import HOUR_S, Simulation, job, policy_of
from tidemill.core.jobs.explain import warnings
from tidemill.core.money import estimates
from tidemill.model.machines import UP, Fault, MachineState
from tidemill.model.offers import ON_DEMAND, SPOT, SPOT_FIRST

SMALL = ["c.small"]


def test_a_cap_holds_through_late_visibility_and_a_lost_reply():
    sim = Simulation(policy_of(max_nodes=4), SMALL)
    sim.cloud.lag_s, sim.controller.lose_replies = 30, 1
    sim.submit(job(array=50))
    assert sim.finish() == {"succeeded": 50}
    assert sim.controller.lose_replies == 0
    assert sim.peak_alive == len(sim.cloud.instances) == 4


def test_a_long_total_outage_neither_forgets_a_node_nor_repeats_its_job():
    sim = Simulation(policy_of(lost_after_s=300), SMALL)
    (job_id,) = sim.submit(job(5 * HOUR_S))
    sim.until_running()
    sim.controller.online = False
    sim.controller.check_links()
    sim.run(4 * HOUR_S)
    assert [node.state.value for node in sim.state.nodes.values()] == ["ready"]
    at_most_usd = sim.check_ledger() + estimates.margin(sim.state).more_usd
    assert at_most_usd == pytest.approx(4 * 0.082, rel=0.02)
    assert "not answering" in sim.reason(job_id)
    sim.controller.online = True
    assert sim.finish() == {"succeeded": 1}
    assert len(sim.spawns) == 1


@pytest.mark.parametrize("lead_s", [-0.5, 0, 0.5])
def test_jobs_that_arrive_as_others_end_launch_nothing(lead_s):
    sim = Simulation(policy_of(max_nodes=200), SMALL)
    sim.cloud.boot_s = (40, 40)
    sim.submit(job(600, array=100))
    sim.until_running(100)
    sim.run(min(at for _, at in sim.spawns.values()) + 600 - lead_s - sim.clock.now)
    sim.submit(job(600, array=100))
    assert sim.finish() == {"succeeded": 200}
    assert len(sim.cloud.instances) == 50


def test_nodes_with_too_little_memory_are_few_and_released():
    sim = Simulation(types=["c.small", "c.medium", "m.medium", "c.large", "g.small", "g.large"])
    sim.cloud.memory_share = 0.01
    (job_id,) = sim.submit(job(gib=3))
    assert sim.finish() == {"failed": 1}
    assert len(sim.cloud.instances) == 3
    assert "less than the 3 GiB that the job needs" in str(sim.job(job_id).reason)


def test_with_one_type_a_job_says_that_its_memory_is_missing():
    sim = Simulation(types=SMALL)
    sim.cloud.memory_share = 0.5
    (job_id,) = sim.submit(job(gib=3))
    sim.run(HOUR_S)
    assert (len(sim.cloud.instances), sim.cloud.alive) == (1, {})
    assert "memory" in sim.reason(job_id)


def test_a_node_whose_setup_fails_is_replaced():
    sim = Simulation(types=SMALL)
    flaws = iter(["setup"])
    sim.cloud.boot_fault_for = lambda _: next(flaws, "")
    sim.submit(job())
    assert sim.finish() == {"succeeded": 1}
    assert len(sim.cloud.instances) == 2


def test_setup_that_always_fails_is_tried_a_few_times_and_shown():
    sim = Simulation(types=SMALL)
    sim.cloud.boot_fault_for = lambda _: "setup"
    (job_id,) = sim.submit(job(array=40))
    sim.run(500)
    assert len(sim.cloud.instances) == 20 + 1 + 1  # after the first round, one at a time
    assert "paused" in sim.reason(f"{job_id}.39") and "no such package" in sim.reason(f"{job_id}.39")
    assert "no such package" in str(sim.job(f"{job_id}.0").reason)
    assert "pool_paused" in [notice.kind for notice in sim.controller.notices]
    assert sim.finish(within_s=30 * 24 * HOUR_S) == {"failed": 40}


def test_a_node_that_never_answers_holds_nobody_up_and_is_given_up():
    sim = Simulation(policy_of(boot_timeout_s=600, idle_timeout_s=30), SMALL)
    flaws = iter(["dead"])
    sim.cloud.boot_fault_for = lambda _: next(flaws, "")
    sim.submit(job(60, cpus=2, array=3))
    sim.run(300)
    assert sim.states() == {"succeeded": 3}
    assert list(sim.cloud.alive) == ["i-1"]
    sim.finish(within_s=500)


def test_sold_out_offers_fall_back_at_once_and_recover_unaided():
    sim = Simulation(policy_of(market=SPOT_FIRST, idle_timeout_s=0), ["c.small", "c.medium"])
    for sold_out, expected in [
        (lambda offer: offer.zone == "a", ("c.small", SPOT, "b")),
        (lambda offer: offer.instance_type == "c.small", ("c.medium", SPOT, "a")),
        (lambda offer: offer.market == SPOT, ("c.small", ON_DEMAND, "a")),
    ]:
        sim.cloud.sold_out, asked_at = sold_out, sim.clock.now
        (job_id,) = sim.submit(job(600))
        sim.finish()
        offer = sim.instance_of(job_id).offer
        assert (offer.instance_type, offer.market, offer.zone) == expected
        assert sim.started_at(job_id) - asked_at < 80
    sim.cloud.sold_out = lambda offer: True
    (job_id,) = sim.submit(job())
    sim.run(600)
    assert "InsufficientInstanceCapacity" in sim.reason(job_id)
    sim.cloud.sold_out = lambda offer: False
    assert sim.finish(within_s=600) == {"succeeded": 4}
    assert sim.cloud.over_the_bucket == 0


@pytest.mark.parametrize("is_named", [True, False])
def test_a_quota_is_used_whole_named_and_outgrown(is_named):
    sim = Simulation(policy_of(max_nodes=100), ["c.small", "c.medium", "c.large", "g.large"])
    sim.cloud.quota_vcpus, sim.cloud.quota_is_named = 30, is_named
    large, array = sim.submit(job(cpus=32, gpus=1), job(HOUR_S, array=96))
    sim.run(400)
    assert sim.states()["running"] == 30
    assert "vCPU quota" in sim.reason(f"{array}.95") and "vCPU quota" in sim.reason(large)
    assert sim.cloud.calls["launch"] < 150
    sim.cloud.quota_vcpus = 200
    sim.until_running(97, within_s=200)
    assert sim.finish() == {"succeeded": 97}


def test_throttling_of_every_call_fails_no_job_and_forgets_no_node():
    sim = Simulation(policy_of(max_nodes=300, idle_timeout_s=30), SMALL, checks_whole_fleet=False)
    sim.submit(job(200, cpus=2, array=200))
    sim.until_running(200)
    sim.cloud.refusing, before = Fault.THROTTLED, sim.cloud.calls.total()
    sim.submit(job(cpus=2, array=20))
    sim.run(300)
    assert sim.cloud.calls.total() - before < 70
    assert len({node.instance_id for node in sim.state.nodes.values()} - {""}) == 200
    sim.cloud.refusing = None
    assert sim.finish() == {"succeeded": 220}


@pytest.mark.parametrize("notice_s", [120, 0])
def test_a_reclaimed_job_reruns_without_using_a_retry(notice_s):
    sim = Simulation(policy_of(market=SPOT), SMALL)
    (job_id,) = sim.submit(job(HOUR_S))
    sim.until_running()
    first = sim.instance_of(job_id)
    sim.cloud.reclaim(first, notice_s)
    assert sim.run(200, lambda: len(sim.spawns) == 2)
    assert sim.instance_of(job_id).offer.zone != first.offer.zone
    assert sim.finish() == {"succeeded": 1}
    assert [row.outcome for row in sim.controller.store.history.attempts(1, 0)] == ["interrupted", "exited"]


@pytest.mark.parametrize("keep_stopped_s", [0, 600])
def test_no_job_starts_on_a_node_that_is_leaving(keep_stopped_s):
    sim = Simulation(policy_of(idle_timeout_s=60, keep_stopped_s=keep_stopped_s), SMALL)
    for number in range(20):
        (job_id,) = sim.submit(job(5))
        sim.run(HOUR_S, lambda: not sim.state.jobs)
        sim.run(59.5 + number / 20)
        assert sim.job(job_id).attempts == 1
    assert sim.finish() == {"succeeded": 20}


def test_two_whole_node_jobs_and_one_stopping_node():
    sim = Simulation(policy_of(idle_timeout_s=10, keep_stopped_s=600), SMALL)
    sim.cloud.shutdown_s = (40, 40)
    sim.submit(job(5))
    sim.run(HOUR_S, lambda: any(each.state is MachineState.STOPPING for each in sim.cloud.alive.values()))
    (array,) = sim.submit(job(600, cpus=2, array=2))
    assert sim.finish() == {"succeeded": 3}
    assert {sim.instance_of(f"{array}.{member}").id for member in (0, 1)} == {"i-2", "i-3"}
    assert sim.cloud.calls["start while stopping"] == 0


def test_with_expired_credentials_jobs_finish_and_idle_nodes_power_off():
    sim = Simulation(policy_of(idle_timeout_s=60), SMALL)
    sim.submit(job(600))
    sim.until_running()
    sim.cloud.refusing = Fault.DENIED
    sim.run(HOUR_S)
    assert sim.states() == {"succeeded": 1}
    assert not any(each.state in UP for each in sim.cloud.alive.values())
    assert "denied" in warnings(sim.state)[0]
    sim.cloud.refusing = None
    sim.finish(within_s=200)
