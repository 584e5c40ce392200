"""Draining a node that is not a host: it finishes its jobs, and leaves."""

from tests.simulation.harness import Simulation, job, policy_of
from tidemill.core import events


def drained_node(**settings):
    sim = Simulation(policy_of(**settings), ["c.large"])
    sim.submit(job(1000))
    sim.until_running()
    sim.tell(events.DrainAsked("node-1", "ada"))
    return sim


def test_it_finishes_its_job_takes_no_other_and_leaves_even_after_a_restart():
    sim = drained_node(max_nodes=1, keep_stopped_s=3600)
    sim.controller.crash(down_s=5)
    sim.run(60)
    (later,) = sim.submit(job())
    sim.run(60)
    assert "node-1 takes no new job, since ada drained it" in sim.reason(later)
    assert sim.finish() == {"succeeded": 2}
    assert sim.job("1").attempts == 1 and sim.instance_of(later) is not sim.instance_of("1")
    assert sim.controller.store.load(sim.clock.now).drains == {}


def test_it_takes_jobs_again_when_it_is_resumed():
    sim = drained_node(max_nodes=1)
    (later,) = sim.submit(job())
    sim.run(60)
    sim.tell(events.ResumeAsked("node-1", "ada"))
    sim.run(5)
    assert sim.instance_of(later) is sim.instance_of("1")


def test_a_job_that_was_only_reserved_on_it_goes_elsewhere():
    sim = Simulation(policy_of(), ["c.large"])
    (reserved,) = sim.submit(job())
    sim.run(60, lambda: sim.cloud.instances)
    (first,) = sim.cloud.instances.values()
    sim.tell(events.DrainAsked("node-1", "ada"))
    assert sim.finish() == {"succeeded": 1}
    assert sim.instance_of(reserved) is not first
