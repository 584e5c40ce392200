import os
import signal
import subprocess
import sys

import pytest

from tests.support import eventually
from tests.support.nodes import NodeRig, RecordingListener, is_running
from tidemill.common.attempt_key import AttemptKey
from tidemill.files.manifest import read_manifest
from tidemill.links import SessionRefusedError, control_connection, log_path
from tidemill.protocol.messages import Stop

# Stands in for agent.sessions: spawns one process, stays busy, and echoes.
ECHO_SESSIONS = """
import types
async def serve(host, reader, writer):
    host.set_busy(writer, True)
    writer.write(b"%d" % host.spawn(["sleep", "60"]).pid)
    while data := await reader.read(100):
        writer.write(data)
    host.set_busy(writer, False)
module = sys.modules["tidemill.agent.sessions"] = types.ModuleType("sessions")
module.serve = serve
"""


@pytest.fixture
def node(tmp_path):
    with NodeRig(tmp_path) as rig:
        yield rig


def test_a_new_link_picks_up_every_log_byte_and_output(node, tmp_path):
    node.connect()
    wait = f"until [ -e {tmp_path}/go ]; do sleep 0.02; done"
    key = node.start(f"seq 100000; {wait}; seq 100001 2000000; seq 500000 > out; touch {tmp_path}/done")
    eventually(lambda: node.log(key).endswith(b"100000\n"))
    node.disconnect()
    os.truncate(log_path(node.logs_dir, key, "stdout"), 12345)
    (tmp_path / "go").touch()
    eventually((tmp_path / "done").exists)
    assert node.connect().known == [key]
    ended = node.ending(key)
    assert node.log(key) == subprocess.check_output(["seq", "2000000"])
    assert node.files(ended.outputs) == {"out": subprocess.check_output(["seq", "500000"])}


def test_the_log_of_an_attempt_that_the_home_has_on_another_node_is_left_alone(node, monkeypatch):
    monkeypatch.setattr(RecordingListener, "ran_elsewhere", lambda _, key: key.job_id == "1", raising=False)
    node.connect()
    forgotten, own = (node.run("echo early; sleep 0.1; echo late") for _ in range(2))
    assert (node.log(forgotten.key), node.log(own.key)) == (b"", b"early\nlate\n")


def test_only_what_the_node_lacks_is_uploaded(node, monkeypatch):
    node.connect()
    files = {"large": os.urandom(3 << 20), "empty": b"", "code": b"1"}
    assert node.printed("wc -c < large", snapshot=node.tree(files)).strip() == str(3 << 20)
    read, chunks = [], node.blobs.chunks
    monkeypatch.setattr(node.blobs, "chunks", lambda digest, _: read.append(digest) or chunks(digest))
    edited = node.tree({**files, "code": b"2"})
    assert [
        node.ending(key).exit_code for key in [node.start("grep 2 code", snapshot=edited) for _ in "abc"]
    ] == [0] * 3
    assert read == [edited, node.blobs.add_bytes(b"2")]


@pytest.mark.parametrize("harm", ["missing", "damaged"])
def test_a_bad_blob_in_the_home_is_an_error(node, harm):
    node.connect()
    snapshot = node.tree({"a": b"1"})
    [path] = map(node.blobs.path, read_manifest(node.blobs, snapshot).digests())
    path.unlink() if harm == "missing" else path.write_bytes(b"2")
    ended = node.run(["true"], snapshot=snapshot)
    assert ended.outcome == "error"
    assert path.name in ended.detail
    assert (node.run(["true"]).exit_code, node.heard["lost"]) == (0, [])


def test_outputs_that_the_node_lost_are_no_success(node):
    node.connect()
    key = node.run("echo 1 > a").key
    node.disconnect()
    node.blobs.prune(set(), 0)
    for blob in (node.directory / "blobs").iterdir():
        blob.write_bytes(b"rot")
    node.connect()
    ended = node.ending(key)
    assert (ended.outcome, ended.outputs) == ("error", "")


def test_a_stop_overtakes_an_upload(node, tmp_path):
    node.connect()
    snapshot = node.tree({"large": os.urandom(8 << 20)})
    os.kill(node.agent_pid, signal.SIGSTOP)
    key = node.start(f"touch {tmp_path}/ran", snapshot=snapshot)
    other = node.start(["true"], snapshot=snapshot)
    node.send(Stop(key))
    os.kill(node.agent_pid, signal.SIGCONT)
    assert (node.ending(key).outcome, node.ending(other).exit_code) == ("stopped", 0)
    assert not (tmp_path / "ran").exists()


def test_an_agent_that_never_answers_is_lost_and_then_found(node, monkeypatch):
    monkeypatch.setattr(control_connection, "PING_EVERY_S", 0.05)
    node.connect()
    os.kill(node.agent_pid, signal.SIGSTOP)
    try:
        eventually(lambda: len(node.heard["lost"]) >= 2)
        assert "has not answered" in node.heard["lost"][0]
        readies = len(node.heard["ready"])
    finally:
        os.kill(node.agent_pid, signal.SIGCONT)
    eventually(lambda: len(node.heard["ready"]) > readies)


def test_a_session_belongs_to_its_attempt_and_keeps_it_from_expiring(node):
    node.start_altered_agent(ECHO_SESSIONS)
    node.connect()
    with pytest.raises(SessionRefusedError, match="job 9 is not running"):
        node.wait_for(node.link.open_session(AttemptKey("9", 1, 0)))
    key = node.start([], hold="h", idle_expiry_s=0.3)
    session = node.wait_for(node.link.open_session(key))
    pid = int(node.wait_for(session.read(100)))
    node.run("sleep 0.7")
    node.wait_for(session.write(b"still here"))
    assert node.wait_for(session.read(100)) == b"still here"
    assert is_running(pid)
    node.on_loop(session.close)
    assert node.ending(key).outcome == "expired"
    assert not is_running(pid)


def test_an_engines_runner_gets_the_command_and_may_ask_for_ranks(node, tmp_path):
    runner = tmp_path / "runner.py"
    runner.write_text(
        "import os, sys, time; print(sys.argv[1:])\n"
        "with open(os.environ['TIDEMILL_CONTROL'], 'w') as file: file.write('{\"ranks\": 3}')\n"
        "time.sleep(60)"
    )
    node.start_altered_agent(
        f"from tidemill.agent.attempts import execution; execution.unpack_runner = lambda _: {str(runner)!r}"
    )
    node.connect()
    key = node.start(["train", "a b"], engine="ray")
    assert node.first_line(key) == "['ray', '--', 'train', 'a b']"
    assert node.hear("scale_wanted").ranks == 3
    assert node.connect(until="scale_wanted").key == key


def test_a_local_link_never_loads_ssh():
    check = "import sys, tidemill.links; sys.exit('asyncssh' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
