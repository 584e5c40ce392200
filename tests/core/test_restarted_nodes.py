from dataclasses import replace

from tests.simulation.harness import HOUR_S, Simulation, job, policy_of
from tidemill.model.nodes import NodeState


def spoil(agent):
    """Its next greeting says that the pool's setup could not be repeated."""
    connect = agent.connect

    def spoilt(tell, settings=None):
        def relay(message):
            tell(replace(message, problem="undone") if hasattr(message, "problem") else message)

        connect(relay, settings)

    agent.connect = spoilt


def test_stopped_nodes_that_a_restart_has_spoilt_fail_no_job():
    sim = Simulation(policy_of(keep_stopped_s=10 * HOUR_S), ["c.small"])
    sim.submit(job(600, array=10))
    sim.run(HOUR_S)
    assert [node.state for node in sim.state.nodes.values()] == [NodeState.STOPPED] * 5
    for instance in sim.cloud.instances.values():
        spoil(instance.agent)

    sim.submit(job())

    assert sim.finish() == {"succeeded": 11}
    assert len(sim.cloud.instances) == 6
