from dataclasses import replace

from tests.simulation.world import HOUR_S, World, job, policy_of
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
    world = World(policy_of(keep_stopped_s=10 * HOUR_S), ["c.small"])
    world.submit(job(600, array=10))
    world.run(HOUR_S)
    assert [node.state for node in world.state.nodes.values()] == [NodeState.STOPPED] * 5
    for instance in world.cloud.instances.values():
        spoil(instance.agent)

    world.submit(job())

    assert world.finish() == {"succeeded": 11}
    assert len(world.cloud.instances) == 6
