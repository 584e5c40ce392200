"""Deadlines and what is learnt of spot, in the real controller on a virtual clock."""

from dataclasses import replace
from random import Random

import pytest

from tests.simulation.harness import HOUR_S, Simulation, job, policy_of
from tidemill.core.spot import history
from tidemill.model.deadlines import after_submit
from tidemill.model.jobs import JobState
from tidemill.model.offers import ON_DEMAND, SPOT, SPOT_FIRST


def timed(hours, within_hours, **options):
    seconds = hours * HOUR_S
    return job(seconds, cpus=2, duration_s=seconds, deadline=after_submit(within_hours * HOUR_S), **options)


def without_spot(seed=0, **settings):
    sim = Simulation(policy_of(market=SPOT_FIRST, **settings), types=["c.small"], seed=seed)
    sim.cloud.sold_out = lambda offer: offer.market == SPOT
    return sim


def late(sim):
    jobs = sim.controller.store.read_jobs("1")
    return [x.id for x in jobs if x.state is not JobState.SUCCEEDED or x.ended_at > x.submission.deadline_at]


def test_a_waiting_job_says_until_when_and_keeps_to_it_across_a_restart():
    sim = without_spot()
    (job_id,) = sim.submit(timed(1, 5))
    sim.run(60)
    reason = sim.controller.core.queries.explainer().reason(sim.state.jobs[job_id])
    assert "wait for cheap spot" in str(reason)
    until = reason.fields["cause"]["fields"]["until"]
    sim.controller.crash(600)
    sim.run(5 * HOUR_S, lambda: sim.cloud.instances)
    assert sim.controller.now == pytest.approx(until, abs=15)
    sim.finish()
    assert late(sim) == []


@pytest.mark.parametrize("options", [{"array": 4, "max_parallel": 1}, {"queue_timeout_s": 600}])
def test_waiting_costs_no_other_member_its_deadline_and_no_job_its_queue_timeout(options):
    sim = without_spot()
    sim.submit(timed(0.5, 4, **options))
    sim.finish()
    assert late(sim) == []


@pytest.mark.parametrize(("vcpus", "waits"), [(2, False), (8, True)])
def test_jobs_that_must_take_turns_under_the_on_demand_quota_stop_waiting_sooner(vcpus, waits):
    sim = without_spot()
    sim.cloud.quota_vcpus = vcpus
    offers = sim.controller.offers["pool"]
    offers[:] = [replace(x, quota_vcpus=vcpus) if x.market == ON_DEMAND else x for x in offers]
    sim.submit(*[timed(0.5, 2.5, resumable=True)] * 4)
    sim.run(600)
    assert bool(sim.cloud.instances) != waits
    sim.finish()
    assert late(sim) == []


def test_a_job_that_another_comes_after_does_not_wait():
    sim = without_spot()
    sim.submit(timed(0.2, 9), timed(0.5, 1, after=("1",)))
    sim.finish()
    assert late(sim) == []


def test_a_job_with_no_slack_keeps_off_an_idle_spot_node_unless_it_can_rent_nothing():
    for max_nodes, market in ((2, ON_DEMAND), (1, SPOT)):
        sim = Simulation(policy_of(market=SPOT_FIRST, max_nodes=max_nodes), types=["c.small"])
        sim.submit(job(1))
        sim.run(100)
        (job_id,) = sim.submit(timed(0.1, 0.15))
        sim.finish()
        assert sim.instance_of(job_id).offer.market == market


def test_a_restarted_controller_looks_for_spot_at_once():
    sim = without_spot()
    (job_id,) = sim.submit(job(HOUR_S, cpus=2, resumable=True, duration_s=HOUR_S))
    sim.until_running()
    sim.cloud.sold_out = lambda offer: False
    sim.controller.crash(5)
    assert sim.run(30, lambda: len(sim.cloud.instances) == 2)
    sim.finish()
    assert (sim.job(job_id).attempts, sim.instance_of(job_id).offer.market) == (2, SPOT)


def test_what_is_learnt_and_what_a_job_has_done_survive_a_restart():
    sim = Simulation(policy_of(market=SPOT_FIRST), types=["c.small"])
    (job_id,) = sim.submit(timed(2, 9, resumable=True))
    sim.until_running()
    sim.run(1200)
    sim.cloud.reclaim(first := sim.instance_of(job_id), 120)
    sim.run(600)
    sim.controller.crash(5)
    sim.run(60)
    pool = sim.state.pools["pool"]
    assert sim.state.jobs[job_id].progress_s == pytest.approx(1200, abs=30)
    assert history.life_s(sim.state, pool, first.offer) < history.ASSUMED_LIFE_S / 2
    assert 30 < history.longest_boot_s(sim.state, pool, first.offer) < 120


@pytest.mark.parametrize(
    ("spec", "settings", "words"),
    [
        (timed(2, 1), {}, "cannot meet its deadline, which is in 1h00m: it needs about 2h00m"),
        (timed(1, 2.5, array=5), {"max_nodes": 2}, "it needs about 3h00m"),
        (timed(1, 2.5, array=3, max_parallel=1), {}, "it needs about 3h00m"),
        (timed(1, 2.5, after=("1",)), {}, "it needs about 3h00m"),
        (timed(1, 9, market=SPOT), {}, "may run only on spot"),
        (timed(1, 2.5, array=4), {"max_nodes": 2}, ""),
    ],
)
def test_a_deadline_that_cannot_be_met_is_known_at_the_submit(spec, settings, words):
    sim = without_spot(**settings)
    sim.submit(timed(2, 30))
    sim.run(1)
    (job_id,) = sim.submit(spec)
    warning = sim.controller.core.queries.deadline_warning(job_id)
    assert words in warning
    assert bool(warning) == bool(words)


@pytest.mark.parametrize(
    ("options", "max_nodes", "is_warned"),
    [
        ({"duration_s": 5 * HOUR_S}, 1, True),
        ({"duration_s": 5 * HOUR_S}, 2, False),
        ({"duration_s": 5 * HOUR_S, "resumable": True, "preemptible": True}, 1, False),
        ({}, 1, False),
    ],
)
def test_the_warning_counts_the_stated_durations_of_jobs_that_fill_the_pool(options, max_nodes, is_warned):
    sim = without_spot(max_nodes=max_nodes)
    sim.submit(job(5 * HOUR_S, cpus=2, **options))
    sim.until_running()
    (job_id,) = sim.submit(timed(1, 3))
    assert ("cannot meet" in sim.controller.core.queries.deadline_warning(job_id)) == is_warned


@pytest.mark.parametrize("seed", range(8))
def test_no_deadline_is_missed_while_zones_come_and_go_and_the_controller_crashes(seed):
    sim, random, empty = without_spot(seed), Random(seed), set()
    sim.cloud.sold_out = lambda offer: offer.market == SPOT and offer.zone in empty
    sim.controller.downtime_s = lambda: 2

    def change(zone):
        empty.symmetric_difference_update({zone})
        for instance in list(sim.alive.values()):
            if sim.cloud.sold_out(instance.offer):
                sim.cloud.reclaim(instance, 120)
        sim.clock.after(random.expovariate(1 / 1500), change, zone)

    for zone in "ab":
        sim.clock.after(random.uniform(0, 600), change, zone)
    for _ in range(4):
        hours = random.uniform(0.2, 1)
        sim.submit(timed(hours, 0.1 + hours * random.uniform(1, 4), resumable=random.random() < 0.6))
    sim.controller.crash_rate, sim.controller.lost_reply_rate = 0.005, 0.05
    sim.finish()
    assert late(sim) == []
