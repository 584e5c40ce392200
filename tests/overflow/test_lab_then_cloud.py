"""Hosts that are slow, dead, drained, added and removed, with a cloud behind them."""

import pytest

from tests.simulation.controller.simulated_controller import SITE
from tests.simulation.harness import Simulation, job, lab_policy, policy_of, pool_policy
from tests.simulation.machines.lab import SIZES, host_offers
from tidemill.model.offers import ON_DEMAND, Offer
from tidemill.model.resources import Resources

WAIT_S = 600
WHOLE_DGX = {"cpus": 16}  # which no other host could hold


def lab_then_cloud(wait_s=0):
    return Simulation(policy_of(lab_policy(overflow_after_s=wait_s), pool_policy("cloud", SITE)))


def place_of(sim, job_id):
    return sim.instance_of(job_id).offer.host or "cloud"


def test_nothing_is_rented_while_hosts_connect_for_the_first_time():
    sim = lab_then_cloud()
    sim.lab.boot_s = (25, 25)
    sim.submit(job(cpus=4, array=8))
    assert sim.finish() == {"succeeded": 8} and not sim.cloud.instances


def test_nothing_is_rented_while_a_host_whose_job_has_ended_connects_again():
    sim = lab_then_cloud(WAIT_S)
    _, waiting = sim.submit(job(300, **WHOLE_DGX), job(**WHOLE_DGX))
    sim.until_running()
    sim.controller.crash(down_s=2 * WAIT_S)
    sim.lab.instances_on("dgx")[0].answers_at = sim.clock.now + 2 * WAIT_S + 15
    sim.run(2 * WAIT_S + 10)
    assert sim.reason(waiting) == "pool lab: waiting a moment to hear from dgx, which may have room"
    assert sim.finish() == {"succeeded": 2} and not sim.cloud.instances


@pytest.mark.parametrize("wait_s", [0, WAIT_S])
@pytest.mark.parametrize("dies", ["before its first answer", "while idle", "while busy, before a restart"])
def test_a_dead_host_keeps_a_job_no_longer_than_the_pool_says(dies, wait_s):
    sim = lab_then_cloud(wait_s)
    if dies != "before its first answer":
        sim.submit(job(10_000 if "busy" in dies else 1, **WHOLE_DGX))
        sim.run(60)
    sim.lab.cut_off("dgx")
    if "restart" in dies:
        sim.controller.crash(down_s=1)
        sim.run(2)
    sim.controller.check_links()
    if dies == "while idle":
        sim.run(45)  # a job that is sent before the loss is noticed may be running there
    sim.submit(job(**WHOLE_DGX))
    assert not sim.run(max(wait_s - 1, 0), lambda: sim.cloud.instances)
    assert sim.run(120, lambda: sim.cloud.instances)


@pytest.mark.parametrize(("known", "wait_s"), [([], WAIT_S), (["old"], 0)])
def test_a_host_of_unknown_size_is_waited_for_only_if_there_is_no_other(known, wait_s):
    sim = lab_then_cloud(WAIT_S)
    unknown = Offer("far", ON_DEMAND, Resources(0, 0), 0.0, host="far", problem="it cannot be reached")
    sim.controller.offers["lab"] = [*host_offers(known), unknown]
    sim.configure(sim.policy)
    sim.run(60)
    sim.submit(job(**WHOLE_DGX))
    assert not sim.run(max(wait_s - 1, 0), lambda: sim.cloud.instances)
    assert sim.run(10, lambda: sim.cloud.instances)


def test_a_drain_outlasts_restarts_and_the_hosts_nodes_and_no_job_waits_for_it():
    sim = lab_then_cloud(WAIT_S)
    (running,) = sim.submit(job(300, **WHOLE_DGX))
    sim.until_running()
    sim.drain("dgx")
    sim.controller.crash(down_s=1)
    sim.run(60)
    sim.set_hosts(["box"])
    sim.run(600)
    assert (sim.job(running).state, sim.job(running).attempts) == ("succeeded", 1)
    sim.set_hosts(SIZES)
    sim.run(60)
    rented, pinned = sim.submit(job(**WHOLE_DGX), job(pool="lab", **WHOLE_DGX))
    assert sim.run(10, lambda: sim.cloud.instances)
    sim.run(300)
    assert sim.reason(pinned).endswith("it needs a host that is drained; run `tidemill nodes resume dgx`")
    sim.resume("dgx")
    sim.finish()
    assert [place_of(sim, each) for each in (rented, pinned)] == ["cloud", "dgx"]


def test_a_new_host_takes_a_waiting_job_and_a_removed_one_finishes_its_own():
    sim = lab_then_cloud(WAIT_S)
    sim.set_hosts(["box"])
    first, second = sim.submit(job(3000, cpus=12), job(3000, cpus=12))
    sim.run(60)
    sim.set_hosts(["dgx"])
    sim.until_running(2, within_s=10)
    assert sim.finish() == {"succeeded": 2} and not sim.cloud.instances
    assert [place_of(sim, each) for each in (first, second)] == ["box", "dgx"]
    assert not sim.lab.instances_on("box")
