"""Of two controllers with one home's keys, a node serves one."""

import dataclasses
import os
import signal

from tests.support import eventually
from tests.support.nodes import NodeRig, is_running
from tidemill.protocol.messages import Release, Start


def reconnect(node, until="ready", **settings):
    node.settings = dataclasses.replace(node.settings, **settings)
    return node.connect(until)


def test_a_home_from_before_a_restore_is_refused_also_after_the_agent_restarts(tmp_path):
    with NodeRig(tmp_path, epoch=5, controller_id="restored") as node:
        node.connect()
        node.disconnect()
        pid = node.agent_pid
        os.kill(pid, signal.SIGTERM)
        eventually(lambda: not is_running(pid), "the agent's exit")
        reconnect(node, "superseded", epoch=4, controller_id="old")
        assert node.heard["ready"] == []
        reconnect(node, epoch=5, controller_id="restarted")


def test_a_restored_controller_may_start_a_key_that_was_released(tmp_path):
    with NodeRig(tmp_path) as node:
        node.connect()
        key = node.start(f"echo run >>{tmp_path}/runs")
        node.ending(key)
        node.send(Release(key))
        node.run("true")
        reconnect(node, epoch=1)
        node.send(Start(key, ["sh", "-c", f"echo run >>{tmp_path}/runs"]))
        assert node.ending(key).exit_code == 0
    assert (tmp_path / "runs").read_text() == "run\nrun\n"
