"""Processes that outlive SIGKILL, as those of another user or in a hung driver do."""

import os
import signal
import time

import pytest

from tests.support import eventually
from tests.support.nodes import NodeRig, is_running
from tidemill.protocol.messages import Release, Stop

LEASE_S = 1.0
# The agent's signals go nowhere for as long as the file exists.
DEAF = """
import os
from tidemill.agent.attempts import unkillable
from tidemill.agent.system import process_trees
process_trees.UNKILLABLE_AFTER_S = process_trees.UNKILLABLE_POLL_S = daemon.HOUSEKEEPING_S = 0.05
unkillable.STUCK_AFTER_S = 0.1
lease.LEASE_FILE, lease.INSTANCE_STORE = {folder!r} + "/lease", {folder!r} + "/no-store"
send = process_trees.ProcessTree._signal
async def send_unless_deaf(*arguments):
    if not os.path.exists({folder!r} + "/deaf"):
        await send(*arguments)
process_trees.ProcessTree._signal = send_unless_deaf
"""


@pytest.fixture
def start_deaf(tmp_path):
    """Starts the agent and a job that it cannot kill. Returns the job's key and pid."""

    def start(node):
        (tmp_path / "deaf").touch()
        node.start_altered_agent(DEAF.format(folder=str(tmp_path)))
        node.connect()
        key = node.start("echo $$; exec sleep 120", grace_s=0.01)
        return key, int(node.first_line(key))

    return start


def ended_keys(node):
    return [ended.key for ended in node.heard["ended"]]


def test_an_attempt_ends_only_when_its_survivors_are_gone(tmp_path, start_deaf):
    with NodeRig(tmp_path) as node:
        key, pid = start_deaf(node)
        node.send(Stop(key))
        eventually(lambda: f"[{pid}] have survived SIGKILL".encode() in node.log(key, "stderr"))
        assert node.printed("sleep 0.3; echo served") == "served\n"
        assert key not in ended_keys(node)
        (tmp_path / "deaf").unlink()
        assert node.ending(key).outcome == "stopped"
        assert not is_running(pid)
        assert node.heard["failed"] == []


def test_the_next_daemon_serves_but_reports_no_loss_while_they_live(tmp_path, start_deaf):
    with NodeRig(tmp_path) as node:
        key, pid = start_deaf(node)
        node.disconnect()
        os.kill(daemon_pid := node.agent_pid, signal.SIGKILL)
        eventually(lambda: not is_running(daemon_pid))
        node.start_altered_agent(DEAF.format(folder=str(tmp_path)))
        assert node.connect().known == [key]
        node.send(Release(key))
        assert node.printed("echo served") == "served\n"
        assert (key in ended_keys(node), is_running(pid)) == (False, True)
        (tmp_path / "deaf").unlink()
        assert node.ending(key).outcome == "lost"
        assert not is_running(pid)


def test_a_rented_node_is_given_up_once_it_holds_nothing_else(tmp_path, start_deaf):
    with NodeRig(tmp_path, lease_s=60) as node:
        key, _ = start_deaf(node)
        other = node.start(f"until [ -e {tmp_path}/go ]; do sleep 0.02; done; sleep 0.4")
        node.send(Stop(key))
        eventually(lambda: b"switched off" in node.log(key, "stderr"))
        (tmp_path / "go").touch()
        assert node.ending(other).exit_code == 0
        assert node.heard["failed"] == []
        node.send(Release(other))
        assert "survived SIGKILL" in node.hear("failed")
        assert key not in ended_keys(node)
        (tmp_path / "deaf").unlink()


def test_survivors_do_not_keep_a_rented_node_on_while_the_controller_is_away(tmp_path, start_deaf):
    with NodeRig(tmp_path, lease_s=LEASE_S) as node:
        key, _ = start_deaf(node)
        node.send(Stop(key))
        eventually(lambda: b"switched off" in node.log(key, "stderr"))
        node.disconnect()
        eventually(lambda: int((tmp_path / "lease").read_text()) < time.time() - LEASE_S, "the lease's end")
        (tmp_path / "deaf").unlink()
