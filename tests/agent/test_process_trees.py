import random
import sys
import time

import psutil
import pytest

from tests.support import eventually, require
from tests.support.nodes import NodeRig, is_running
from tidemill.protocol.messages import Stop

SETSID = "python3 -c 'import os, sys; os.setsid(); os.execvp(sys.argv[1], sys.argv[1:])'"
ANNOUNCE = "/bin/sh -c 'trap \"\" TERM; echo $$ > pid; exec sleep 60'"
ESCAPES = {
    "background": f"{ANNOUNCE} &",
    "setsid and double fork": f"({SETSID} {ANNOUNCE} &);",
    "empty environment": f"env -i {ANNOUNCE} &",
}
REPORT = "until [ -s pid ]; do sleep 0.01; done; cat pid;"
PATH = "/usr/bin:/bin"


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with NodeRig(tmp_path_factory.mktemp("own")) as own, NodeRig(tmp_path_factory.mktemp("ps")) as portable:
        portable.start_altered_agent("daemon.this_system = process_table.PortableSystem")
        own.connect()
        portable.connect()
        yield {"own": own, "portable": portable}


@pytest.fixture(params=["own", "portable"])
def node(request, nodes):
    return nodes[request.param]


@pytest.mark.parametrize("ending", ["stopped", "exited"])
@pytest.mark.parametrize("escape", ESCAPES)
def test_no_process_outlives_its_attempt(node, escape, ending):
    check_tree_ends(node, ESCAPES[escape], ending)


@pytest.mark.parametrize("ending", ["stopped", "exited"])
def test_on_linux_not_even_one_that_sheds_parent_session_and_environment(nodes, ending):
    require(sys.platform == "linux", "needs Linux")
    check_tree_ends(nodes["own"], f"({SETSID} env -i {ANNOUNCE} >/dev/null 2>&1 &);", ending)


def check_tree_ends(node, escape, ending):
    last = "sleep 60" if ending == "stopped" else "true"
    key = node.start(f"{escape} {REPORT} {last}", grace_s=0.05, path=PATH)
    pid = int(node.first_line(key))
    if ending == "stopped":
        assert is_running(pid)
        node.send(Stop(key))
    assert node.ending(key).outcome == ending
    assert not is_running(pid)


def test_a_neighbours_processes_are_left_alone(node):
    neighbour = node.start(f"{ESCAPES['setsid and double fork']} {REPORT} sleep 60", grace_s=0, path=PATH)
    pid = int(node.first_line(neighbour))
    node.run("sleep 60 &", grace_s=0)
    assert is_running(pid)
    node.send(Stop(neighbour))
    node.ending(neighbour)


def test_the_grace_leaves_time_to_clean_up(node):
    key = node.start("trap 'sleep 0.3; echo saved > file; exit' TERM; echo up; sleep 60 & wait", grace_s=20)
    node.first_line(key)
    node.send(Stop(key))
    assert node.files(node.ending(key).outputs) == {"file": b"saved\n"}


def test_a_helper_may_finish_writing_after_a_normal_exit(node):
    assert node.printed("(sleep 0.05; echo late) &") == "late\n"


def test_stops_at_any_moment_leave_nothing_behind(tmp_path):
    dice = random.Random(1)
    commands = ["true", "echo 1 > out", "seq 9999", "sleep 60 &", "echo 1 > $TIDEMILL_CHECKPOINT/c; exit 1"]
    with NodeRig(tmp_path) as node:
        node.connect()
        agent = psutil.Process(node.agent_pid)
        snapshots = ["", node.tree({"a": b"1"}), node.tree({f"f{n}": b"%d" % n for n in range(40)})]
        descriptors = agent.num_fds()
        keys = []
        for number in range(60):
            setup = dice.choice(["", "", f"echo {number % 3}"])
            fields = {"snapshot": dice.choice(snapshots), "setup": setup, "env": {"PATH": str(tmp_path)}}
            keys.append(node.start(f"PATH={PATH}; {dice.choice(commands)}", **fields))
            time.sleep(dice.choice([0, 0, 0.002, 0.02]))
            node.send(Stop(dice.choice(keys[-3:])))
        assert {node.ending(key).outcome for key in keys} <= {"exited", "stopped"}
        assert len(node.heard["ended"]) == len(keys)
        assert (agent.children(), (node.directory / "agent.log").read_text()) == ([], "")
        lasting = ("the journal", "the log mirror", "the folder of short links")
        eventually(lambda: agent.num_fds() <= descriptors + len(lasting), f"all but {lasting} to close")
