"""How a resumable attempt ends."""

import os
import signal

from tests.support import eventually
from tests.support.nodes import is_running
from tidemill.protocol.messages import Stop


def test_an_exit_with_0_on_request_is_no_success(node):
    script = "trap 'echo 7 > $TIDEMILL_CHECKPOINT/step; exit 0' TERM; echo; sleep 60 & wait"
    key = node.start(script, resumable=True)
    node.first_line(key)
    node.send(Stop(key, to_resume=True))
    ended = node.ending(key)
    assert (ended.outcome, ended.checkpoint_problem) == ("stopped", "")
    assert node.files(ended.checkpoint) == {"step": b"7\n"}


def test_earlier_outputs_are_put_back_but_no_part_of_a_checkpoint(node):
    earlier = node.tree({"part-0": b"0", "saved/half": b"h"})
    ended = node.run("ls", resumable=True, earlier_outputs=earlier, checkpoint_paths=("saved",))
    assert (node.log(ended.key), node.files(ended.outputs)) == (b"part-0\n", {"part-0": b"0"})


def test_earlier_outputs_that_it_deletes_are_replaced_by_none(node):
    ended = node.run("rm part-0", resumable=True, earlier_outputs=node.tree({"part-0": b"0"}))
    assert ended.outputs and node.files(ended.outputs) == {}


def test_its_log_names_a_file_that_will_not_come_along(node):
    key = node.start("touch part result; echo; sleep 60", resumable=True, outputs=("result",))
    node.first_line(key)
    node.send(Stop(key, to_resume=True))
    assert 0 < node.ending(key).command_s < 60
    assert b"--output leaves out files such as 'part'" in node.log(key, "stderr")


def test_it_has_only_the_rest_of_its_timeout(node):
    ended = node.run("sleep 60", resumable=True, timeout_s=600, timeout_used_s=599.9)
    assert ended.outcome == "timed-out"
    assert ended.detail == "it ran for longer than the timeout of 600s, of which earlier attempts used 599.9s"


def test_a_request_that_comes_just_after_its_own_exit_changes_nothing(node, tmp_path):
    key = node.start(f"echo $$; until [ -e {tmp_path}/go ]; do sleep 0.01; done", resumable=True)
    pid = int(node.first_line(key))
    (tmp_path / "go").touch()
    eventually(
        lambda: not os.path.exists(f"/proc/{pid}") and not is_running(pid), "its exit", interval_s=0.005
    )
    node.send(Stop(key, to_resume=True))
    assert (node.ending(key).outcome, node.ending(key).exit_code) == ("exited", 0)


def test_a_shutdown_that_reaches_it_before_the_agent_is_no_success(node):
    key = node.start("trap 'exit 0' TERM; echo $$; sleep 60 & wait", resumable=True)
    pid, agent_pid = int(node.first_line(key)), node.agent_pid
    os.kill(pid, signal.SIGTERM)
    eventually(lambda: not is_running(pid), "its exit", interval_s=0.005)
    os.kill(agent_pid, signal.SIGTERM)
    eventually(lambda: not is_running(agent_pid), "the agent's exit")
    node.disconnect()
    node.connect()
    assert node.ending(key).outcome == "lost"
