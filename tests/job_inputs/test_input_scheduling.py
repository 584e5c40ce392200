"""Where jobs with inputs are placed."""

from dataclasses import replace

import pytest

from tests.simulation.controller.simulated_controller import SITE
from tests.simulation.harness import HOUR_S, Simulation, job, policy_of, pool_policy
from tidemill.core import events
from tidemill.model.inputs import InputSize, InputSummary
from tidemill.model.resources import GIB

DATA, OTHER = InputSize("data", 60 * GIB), InputSize("other", 60 * GIB)


def cloud_with_disks(disks_gib, **settings):
    sim = Simulation(policy_of(pool_policy("pool", SITE, idle_timeout_s=HOUR_S, **settings)), disks_gib)
    offers = sim.controller.offers["pool"]
    offers[:] = [
        replace(each, capacity=each.capacity._replace(scratch_bytes=disks_gib[each.instance_type] * GIB))
        for each in offers
    ]
    sim.controller.crash(1)
    sim.run(5)
    return sim


def sharing(*inputs):
    return InputSummary("", "", 0, inputs, (inputs,))


def nodes_of(sim, *ids):
    return [slot.node_id for job_id in ids for slot in sim.state.jobs[job_id].slots]


def idle_nodes(sim, count):
    sim.submit(job(10, cpus=2, array=count))
    assert sim.run(HOUR_S, lambda: not sim.state.jobs)
    assert len(sim.state.nodes) == count
    return list(sim.state.nodes)


@pytest.mark.parametrize("max_nodes", [3, 10], ids=["full pool", "may rent"])
@pytest.mark.parametrize("holder", range(3))
def test_a_job_goes_to_the_node_that_has_its_input(max_nodes, holder):
    sim = cloud_with_disks({"c.small": 100}, max_nodes=max_nodes)
    nodes = idle_nodes(sim, 3)
    sim.tell(events.InputsCached(nodes[holder], frozenset({"data"})))
    sim.tell(events.InputsCached(nodes[holder - 1], frozenset({"other"})))
    (job_id,) = sim.submit(job(input_summary=sharing(DATA)))
    sim.until_running()
    assert nodes_of(sim, job_id) == [nodes[holder]]


@pytest.mark.parametrize("max_nodes", [3, 10], ids=["full pool", "may rent"])
@pytest.mark.parametrize("order", [(2, 0, 1), (1, 2, 0)])
def test_each_member_goes_to_the_node_that_has_its_own(max_nodes, order):
    sim = cloud_with_disks({"c.small": 100}, max_nodes=max_nodes)
    nodes = idle_nodes(sim, 3)
    for index, node in enumerate(nodes):
        sim.tell(events.InputsCached(node, frozenset({f"shard {index}"})))
    shards = tuple((InputSize(f"shard {index}", GIB),) for index in order)
    (array,) = sim.submit(job(cpus=2, array=3, input_summary=InputSummary("", "", GIB, (), shards)))
    sim.until_running(3)
    assert nodes_of(sim, *(f"{array}.{index}" for index in range(3))) == [nodes[index] for index in order]


@pytest.mark.parametrize("holders", [(0, 1), (2, 3)])
def test_a_gang_takes_the_nodes_that_have_its_input(holders):
    sim = cloud_with_disks({"c.small": 100}, max_nodes=4)
    nodes = idle_nodes(sim, 4)
    for index in holders:
        sim.tell(events.InputsCached(nodes[index], frozenset({"data"})))
    (job_id,) = sim.submit(job(nodes=2, input_summary=sharing(DATA)))
    sim.until_running(2)
    assert sorted(nodes_of(sim, job_id)) == [nodes[index] for index in holders]


def test_no_job_waits_for_the_node_that_has_its_input():
    sim = cloud_with_disks({"c.small": 100}, max_nodes=2)
    nodes = idle_nodes(sim, 2)
    sim.tell(events.InputsCached(nodes[1], frozenset({"data"})))
    sim.submit(job(HOUR_S, cpus=2, array=2, input_summary=sharing(DATA)))
    sim.until_running(2, within_s=20)


def test_a_shared_input_counts_once_on_a_node_and_two_do_not_overfill_it():
    sim = cloud_with_disks({"c.medium": 100}, max_nodes=10)
    (first,) = sim.submit(job(HOUR_S, array=3, input_summary=sharing(DATA)))
    sim.until_running(3)
    (node,) = sim.state.nodes
    large_scratch = job(HOUR_S)
    large_scratch = replace(large_scratch, need=large_scratch.need._replace(scratch_bytes=50 * GIB))
    others = sim.submit(job(HOUR_S, input_summary=sharing(OTHER)), large_scratch)
    sim.until_running(5)
    assert len({node, *nodes_of(sim, *others)}) == 3
    assert set(nodes_of(sim, *(f"{first}.{index}" for index in range(3)))) == {node}


def test_jobs_whose_inputs_fit_only_one_at_a_time_take_turns():
    sim = cloud_with_disks({"c.medium": 100}, max_nodes=1)
    first, second = sim.submit(job(input_summary=sharing(DATA)), job(input_summary=sharing(OTHER)))
    assert sim.finish() == {"succeeded": 2}
    assert sim.started_at(second) >= sim.started_at(first) + 60


@pytest.mark.parametrize("summary", [sharing(DATA), InputSummary("", "", DATA.disk_bytes)])
def test_a_machine_is_rented_whose_disk_holds_the_input(summary):
    sim = cloud_with_disks({"c.small": 50, "m.medium": 100})
    sim.submit(job(input_summary=summary))
    sim.until_running()
    assert [node.offer.instance_type for node in sim.state.nodes.values()] == ["m.medium"]
