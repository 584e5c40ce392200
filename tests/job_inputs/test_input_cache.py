"""The node's cache, with a real agent. Local inputs stand for all kinds."""

import os
import signal
import subprocess

import pytest

from tests.support import eventually, require
from tests.support.containers import IMAGE, own_podman
from tests.support.nodes import NodeRig
from tidemill.files.manifest import read_manifest
from tidemill.protocol.inputs import LOCAL, PinnedInput
from tidemill.protocol.messages import Release, Stop

MIB = 1 << 20
FILES = {"a": b"first\n", "sub/b": b"second\n"}
CANNOT_MOUNT = """
from tidemill.agent.inputs import placement
async def refuse(*_): return False
placement.mount_read_only = refuse
"""
WAYS = {"mount": "", "copy": CANNOT_MOUNT, "link": f"{CANNOT_MOUNT}placement.MAX_COPY_BYTES = 0"}
# As on a host where one job has a container, and the next has none.
MOUNTS_ONCE = """
from tidemill.agent.inputs import mounts
ways = [mounts.mount_read_only]
placement.mount_read_only = lambda *given: (ways.pop() if ways else refuse)(*given)
"""
DAMAGE = "chmod -R u+w in/data/; echo bad > in/data/a; rm in/data/sub/b; touch in/data/new; echo out > in/out"
READ = "cat in/data/a in/data/sub/b; ls in/data"


def pin(node, files, name="one"):
    size = sum(map(len, files.values()))
    manifest = node.tree({f"content/{path}": data for path, data in files.items()})
    return PinnedInput(name, LOCAL, name, size, size, len(files), True, manifest)


def cached(node):
    folder = node.directory / "inputs"
    return sorted(name.rpartition("-")[0] for name in os.listdir(folder))


def mounts(node):
    with open("/proc/self/mounts") as table:
        return [line for line in table if f" {node.directory}/" in line]


def require_mounts(tmp_path):
    is_allowed = subprocess.run(["mount", "--bind", tmp_path, tmp_path], capture_output=True).returncode == 0
    require(is_allowed, "needs root, to mount")
    subprocess.run(["umount", tmp_path], check=True)


@pytest.fixture
def node(tmp_path):
    with NodeRig(tmp_path) as rig:
        yield rig


@pytest.mark.parametrize("way", ["mount", "copy"])
def test_a_job_can_harm_neither_the_cache_nor_a_job_beside_it(node, tmp_path, way):
    if way == "mount":
        require_mounts(tmp_path)
    node.start_altered_agent(WAYS[way])
    node.connect()
    inputs = {"in/data": pin(node, FILES)}
    reader = node.start(f"echo up; until [ -e {tmp_path}/go ]; do sleep 0.02; done; {READ}", inputs=inputs)
    node.first_line(reader)
    folders = os.listdir(node.directory / "inputs")

    ended = node.run(DAMAGE, inputs=inputs)
    (tmp_path / "go").touch()
    assert node.files(ended.outputs) == {"in/out": b"out\n"}
    assert (node.ending(reader).outputs, node.log(reader)) == ("", b"up\nfirst\nsecond\na\nsub\n")
    assert node.printed(READ, inputs=inputs) == "first\nsecond\na\nsub\n"
    assert (os.listdir(node.directory / "inputs"), mounts(node)) == (folders, [])


def test_where_only_modes_protect_an_input_no_job_succeeds_on_a_changed_one(node, tmp_path):
    node.start_altered_agent(WAYS["link"])
    node.connect()
    inputs = {"in/data": pin(node, FILES)}
    assert node.printed("ln in/data/a linked; rm linked; echo fine", inputs=inputs) == "fine\n"
    reader = node.start(f"echo up; until [ -e {tmp_path}/go ]; do sleep 0.02; done", inputs=inputs)
    node.first_line(reader)
    writer = node.run(DAMAGE, inputs=inputs)
    (tmp_path / "go").touch()
    for ended in (writer, node.ending(reader)):
        assert (ended.outcome, "its input in/data was changed while it ran" in ended.detail) == (
            "error",
            True,
        )
    assert node.printed(READ, inputs=inputs) == "first\nsecond\na\nsub\n"
    eventually(lambda: cached(node) == ["one"])


@pytest.mark.parametrize("beside", ["link", "mount"])
def test_no_job_succeeds_beside_one_that_wrote_and_set_the_time_back(node, tmp_path, beside):
    if beside == "mount":
        require_mounts(tmp_path)
    node.start_altered_agent(WAYS["link"] + (MOUNTS_ONCE if beside == "mount" else ""))
    node.connect()
    inputs = {"data": pin(node, FILES)}
    reader = node.start(
        f"echo up; until [ -e {tmp_path}/go ]; do sleep 0.02; done; cat data/a", inputs=inputs
    )
    node.first_line(reader)
    node.run("echo wrong > a; touch -r data/a a; chmod u+w data/a; cp -p a data/a", inputs=inputs)
    (tmp_path / "go").touch()
    ended = node.ending(reader)
    assert (node.log(reader), ended.outcome) == (b"up\nwrong\n", "error")
    assert "its input data was changed" in ended.detail


def test_an_input_hides_what_was_submitted_and_never_leaves_the_copy(node, tmp_path):
    node.connect()
    inputs = {"in/data": pin(node, FILES)}
    ended = node.run(READ, inputs=inputs, snapshot=node.tree({"in/data/own": b"x", "in/kept": b"y"}))
    assert (node.log(ended.key), ended.outputs) == (b"first\nsecond\na\nsub\n", "")

    ended = node.run("echo out > out", inputs=inputs, snapshot=node.tree({"in/data": b"a file"}))
    assert read_manifest(node.blobs, ended.outputs).deleted == {}

    ended = node.run("true", inputs=inputs, snapshot=node.tree({"in": b"a file"}))
    assert (ended.outcome, "needs a folder at in" in ended.detail) == ("error", True)

    (tmp_path / "elsewhere/data").mkdir(parents=True)
    node.run(f"mv in moved && ln -s {tmp_path}/elsewhere in", inputs=inputs)
    assert ((tmp_path / "elsewhere/data").is_dir(), mounts(node)) == (True, [])


def test_a_setup_that_names_an_input_sees_it_and_runs_again_when_it_changes(node):
    node.connect()
    setup = "cat data/a >> $TIDEMILL_ENV/seen; ls >> $TIDEMILL_ENV/seen"
    for name in ("one", "two"):
        inputs = {"data": pin(node, {"a": f"{name}\n".encode()}, name), "unnamed": pin(node, FILES, "other")}
        ended = node.run("cat $TIDEMILL_ENV/seen unnamed/a", setup=setup, inputs=inputs)
        assert (node.log(ended.key).decode(), ended.outputs) == (f"{name}\ndata\nfirst\n", "")


def test_the_cache_outlasts_its_agent_and_is_checked_before_each_use(node):
    node.connect()
    inputs = {"in/data": pin(node, FILES)}
    node.printed("true", inputs=inputs)
    (folder,) = (node.directory / "inputs").iterdir()
    node.heard["inputs_cached"].clear()
    os.kill(node.agent_pid, signal.SIGTERM)
    node.hear("inputs_cached", lambda message: message.ids == ["one"])

    key = node.start("echo up; sleep 60", inputs=inputs)
    node.first_line(key)
    os.kill(node.agent_pid, signal.SIGKILL)
    assert node.ending(key).outcome == "lost"
    assert (list((node.directory / "inputs").iterdir()), mounts(node)) == ([folder], [])

    (folder / "content/a").chmod(0o644)
    (folder / "content/a").write_bytes(b"wrong\n")
    ended = node.run(READ, inputs=inputs)
    assert node.log(ended.key) == b"first\nsecond\na\nsub\n"
    assert b"was changed, so it is fetched again" in node.log(ended.key, "stderr")


def test_the_cache_keeps_to_its_bound_and_drops_what_was_used_longest_ago(tmp_path):
    with NodeRig(tmp_path, capacity_disk_bytes=5 * MIB) as node:
        node.connect()
        pins = {name: pin(node, {"a": name.encode() * MIB}, name) for name in "abcd"}
        key = node.start("echo up; sleep 60", inputs={"data": pins["a"]})
        node.first_line(key)
        for name in "bcbd":
            node.printed("true", inputs={"data": pins[name]})
        eventually(lambda: cached(node) == ["a", "d"], lambda: cached(node))
        node.send(Stop(key))
        node.ending(key)


def test_on_a_small_disk_inputs_make_way_and_wait_for_each_other(small_disk, tmp_path):
    small_disk(64, tmp_path / "nodes")
    with NodeRig(tmp_path) as node:
        node.connect()
        one, two = (pin(node, {name: bytes(MIB) for name in map(str, range(30))}, name) for name in "12")
        first = node.start(f"echo up; until [ -e {tmp_path}/go ]; do sleep 0.02; done", inputs={"data": one})
        node.first_line(first)
        second = node.start("ls data | wc -l", inputs={"data": two})
        node.hear("waits_for_room", lambda wait: wait.key == second)
        (tmp_path / "go").touch()
        assert (node.ending(second).exit_code, node.log(second), cached(node)) == (0, b"30\n", ["2"])
        node.send(Release(second))

        node.printed("head -c 35m /dev/zero > $TMPDIR/big", scratch_bytes=35 * MIB)
        assert cached(node) == []


@pytest.mark.system
def test_a_container_reads_inputs_and_cannot_write_them(tmp_path):
    with own_podman(tmp_path), NodeRig(tmp_path) as node:
        node.connect()
        inputs = {'in/a:b,"c"': pin(node, FILES)}
        ended = node.run("cd in/a*; echo bad > a; chmod 777 a; cat a sub/b", inputs=inputs, image=IMAGE)
        assert (node.log(ended.key), ended.outputs) == (b"first\nsecond\n", "")
        assert node.log(ended.key, "stderr").count(b"Read-only file system") == 2
