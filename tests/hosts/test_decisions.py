"""What the core decides about hosts, on a virtual clock."""

from dataclasses import replace

import pytest

from tests.simulation.harness import SITE, Simulation, job, lab_policy, policy_of, pool_policy
from tests.simulation.machines.lab import SIZES, host_offers
from tidemill.core import events
from tidemill.model.reasons import Why
from tidemill.model.resources import Resources


def lab_with(*pools, **changes):
    """`changes` are to each host's offer, by its name."""
    sim = Simulation(policy_of(lab_policy(), *pools))
    sim.controller.offers["lab"] = [replace(each, **changes.get(each.host, {})) for each in host_offers()]
    sim.configure(sim.policy)
    return sim


def hosts_used(sim):
    return {instance.offer.host for instance, _ in sim.spawns.values()}


def test_a_job_goes_only_to_hosts_that_can_run_its_image_and_its_packages():
    sim = lab_with(dgx={"runs_containers": False}, box={"runs_containers": False, "arch": "arm64"})
    (contained,) = sim.submit(job(image="busybox", array=8))
    (compiled,) = sim.submit(job(archs=("arm64",), array=20))
    assert sim.finish() == {"succeeded": 28}
    assert {sim.instance_of(f"{contained}.{index}").offer.host for index in range(8)} == {"old"}
    assert {sim.instance_of(f"{compiled}.{index}").offer.host for index in range(20)} == {"box"}


def test_a_job_whose_image_no_host_can_run_rents_a_machine():
    lacking = {"runs_containers": False}
    sim = lab_with(pool_policy("cloud", SITE), dgx=lacking, box=lacking, old=lacking)
    sim.submit(job(image="busybox"))
    assert sim.finish() == {"succeeded": 1}
    assert hosts_used(sim) == {""}


def test_a_host_that_cannot_be_used_is_asked_less_and_less_often_and_joins_when_it_can():
    sim = lab_with(dgx={"problem": "the key was refused", "capacity": Resources()})
    (gang,) = sim.submit(job(nodes=3))
    sim.run(3600)
    assert "host dgx: the key was refused" in str(sim.reason(gang))
    assert sim.state.pools["lab"].host_retry_s == sim.state.timings.host_retry_longest_s
    sim.controller.offers["lab"] = host_offers()
    assert sim.finish(within_s=300) == {"succeeded": 1}
    assert hosts_used(sim) == {"dgx", "box", "old"}


@pytest.mark.parametrize("answers", [True, False])
def test_nothing_is_rented_while_a_first_login_is_under_way(answers):
    silent = {"problem": "no answer", "capacity": Resources()}
    sim = lab_with(pool_policy("cloud", SITE), **dict.fromkeys(SIZES, silent | {"is_awaited": True}))
    (waiting,) = sim.submit(job())
    sim.run(60)
    assert "waiting a moment to hear from dgx" in sim.reason(waiting)
    sim.controller.offers["lab"] = [replace(each, **{} if answers else silent) for each in host_offers()]
    assert sim.finish(within_s=600) == {"succeeded": 1}
    assert bool(sim.cloud.instances) != answers


def test_idle_hosts_keep_their_nodes():
    sim = lab_with()
    sim.run(24 * 3600)
    assert [(node.id, node.state.value) for node in sim.stored_nodes()] == [
        (f"node-{n}", "ready") for n in (1, 2, 3)
    ]


def test_a_hold_that_waits_for_its_own_host_keeps_no_other_from_jobs():
    sim = lab_with()
    (first,) = sim.submit(job(hold="held", cpus=4))
    sim.run(60)
    sim.tell(events.CancelAsked([first], Why.CANCELLED(user="ada")))
    sim.run(60)
    own = sim.instance_of(first).offer.host
    sim.lab.cut_off(own)
    sim.controller.check_links()
    sim.run(600)
    (second,) = sim.submit(job(hold="held", cpus=4))
    sim.submit(job(array=4))
    sim.run(600)
    assert sim.states() == {"cancelled": 1, "queued": 1, "succeeded": 4}
    sim.lab.cut_off(own, False)
    sim.until_running()
    sim.run(10)
    assert sim.instance_of(second).offer.host == own
