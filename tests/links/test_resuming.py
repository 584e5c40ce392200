"""Transfers between the home and a node, broken in the middle of a large file."""

import asyncio
import os
import signal
from pathlib import Path

import pytest

from tests.support import eventually
from tests.support.nodes import NodeRig
from tidemill.protocol import progress_reports
from tidemill.protocol.channel import Channel
from tidemill.protocol.messages import Release, Stop

MIB = 1 << 20
DATA = os.urandom(12 * MIB)


class Traffic:
    """Counts the bytes of blobs that the link sends and receives, and can hold it after some."""

    def __init__(self, monkeypatch):
        self.moved_bytes, self.hold_at = 0, float("inf")
        send, receive = Channel.send_encoded, Channel.receive_run

        async def counted_send(channel, data):
            await self._count(len(data))
            await send(channel, data)

        async def counted_receive(channel, kind):
            frames = await receive(channel, kind)
            await self._count(sum(len(frame.body) for frame in frames))
            return frames

        monkeypatch.setattr(Channel, "send_encoded", counted_send)
        monkeypatch.setattr(Channel, "receive_run", counted_receive)
        monkeypatch.setattr(progress_reports, "REPORT_EVERY_S", 0.02)

    async def _count(self, size_bytes):
        if size_bytes > 1000 and self.moved_bytes >= self.hold_at:
            await asyncio.Event().wait()
        self.moved_bytes += size_bytes

    def start_counting(self):
        self.moved_bytes, self.hold_at = 0, float("inf")


@pytest.fixture
def traffic(monkeypatch):
    return Traffic(monkeypatch)


@pytest.fixture
def node(tmp_path, traffic):
    with NodeRig(tmp_path) as rig:
        rig.connect()
        yield rig


def partials(node):
    """By `os.walk`, which passes over a folder that the agent has just deleted."""
    walk = os.walk(node.directory.parent.parent)
    return [Path(folder, name) for folder, _, names in walk for name in names if name.startswith("partial-")]


def held_part_way(node, traffic, direction, tmp_path):
    """Returns the key, and what starts the attempt again."""
    (tmp_path / "data").write_bytes(DATA)
    if direction == "to the node":
        command, fields = f"cmp data {tmp_path}/data", {"snapshot": node.tree({"data": DATA})}
    else:
        command, fields = f"cp {tmp_path}/data out", {}
    traffic.hold_at = 7 * MIB
    key = node.start(command, **fields)
    eventually(lambda: any(path.stat().st_size >= 6 * MIB for path in partials(node)))
    return key, lambda: node.start(command, key=key, **fields)


@pytest.mark.parametrize("fault", ["cut link", "killed agent", "damaged part"])
@pytest.mark.parametrize("direction", ["to the node", "from the node"])
def test_a_large_file_goes_on_where_it_was_cut(node, traffic, tmp_path, direction, fault):
    key, start_again = held_part_way(node, traffic, direction, tmp_path)
    progress = node.hear("transferring", lambda message: message.progress.done_bytes >= 6 * MIB).progress
    expected = ("download", "snapshot") if direction == "to the node" else ("upload", "outputs")
    assert (progress.direction, progress.what, progress.total_bytes // MIB) == (*expected, 12)
    assert progress.bytes_per_s > 0
    node.disconnect()
    if fault == "killed agent":
        os.kill(node.agent_pid, signal.SIGKILL)
    elif fault == "damaged part":
        os.kill(node.agent_pid, signal.SIGKILL)
        with open(partials(node)[0], "r+b") as file:
            file.write(bytes(4096))
    traffic.start_counting()
    node.connect()
    start_again()
    ended = node.ending(key)
    assert (ended.outcome, ended.exit_code) == ("exited", 0)
    assert node.files(ended.outputs) == ({} if direction == "to the node" else {"out": DATA})
    assert (traffic.moved_bytes > 12 * MIB) if fault == "damaged part" else (traffic.moved_bytes < 6.1 * MIB)
    assert partials(node) == []


def test_a_cancel_leaves_no_part_on_the_node(node, traffic, tmp_path):
    key, _ = held_part_way(node, traffic, "to the node", tmp_path)
    node.send(Stop(key))
    assert node.ending(key).outcome == "stopped"
    node.send(Release(key))
    eventually(lambda: partials(node) == [])


def test_a_checkpoint_sends_only_the_files_that_changed(node, traffic, tmp_path):
    key = node.start(
        "cd $TIDEMILL_CHECKPOINT; head -c 4M /dev/urandom > model; cp model $TIDEMILL_SCRATCH; echo 1 > step;"
        f"until [ -e {tmp_path}/go ]; do sleep 0.02; done;"
        "cp $TIDEMILL_SCRATCH/model .; echo 2 > step; exit 1",
        checkpoint_every_s=0.1,
    )
    first = node.files(node.hear("checkpointed", lambda m: "step" in node.files(m.manifest)).manifest)
    traffic.start_counting()
    (tmp_path / "go").touch()
    assert node.files(node.ending(key).checkpoint) == {**first, "step": b"2\n"}
    assert traffic.moved_bytes < 10_000
