"""A node's disk fills up."""

import os

import pytest

from tests.fleet.helpers import ended
from tests.support import eventually
from tests.support.disks import MIB
from tests.support.nodes import NodeRig

pytestmark = pytest.mark.system

EIGHT_CPUS = "pools: {here: {provider: local, cpus: 8, memory: 16GiB, max_nodes: 1}}"


def test_members_wait_for_room_for_their_copies(small_home):
    home, _ = small_home(200, EIGHT_CPUS)
    home.write("data", os.urandom(30 * MIB))
    gate = home.work.parent / "gate"
    line = f"until [ -e {gate} ]; do sleep 0.05; done; wc -c < data > size"
    array = home.submit("--array", 12, "--", "sh", "-c", line)

    def reasons():
        return [home.client.job(f"{array}.{member}").info().reason or "" for member in range(8)]

    eventually(lambda: any("of free space on the disk of node-1" in each for each in reasons()), reasons)
    assert any("no room on the disk" in warning for warning in home.client.status().warnings)
    gate.touch()

    view = home.client.job(array).wait(90).info()
    assert view.members["succeeded"] == 12
    assert {job.attempts for job in home.client.jobs()} == {1}


def test_a_local_queue_waits_while_the_disk_is_full_of_what_jobs_left(small_disk, home):
    disk = small_disk(100, home.path / "local")
    home.configure("pools: {here: {provider: local, cpus: 1, memory: 2GiB, max_nodes: 1}}")
    line = f"head -c {30 * MIB} /dev/zero > {disk.path}/fillers/$TIDEMILL_INDEX"
    array = home.client.submit(line, array=4)
    warnings = lambda: "".join(home.client.status().warnings)  # noqa: E731
    eventually(lambda: "no room on the disk" in warnings(), array.info, timeout_s=60)
    assert not array.info().members.get("failed")
    disk.empty()
    assert array.wait(60).state == "succeeded"


def test_an_upload_waits_for_room_and_spares_the_running_job(small_disk, tmp_path):
    node = NodeRig(tmp_path)
    small_disk(64, node.directory)
    with node:
        node.connect()
        gate = f"until [ -e {tmp_path}/go ]; do sleep 0.05; done"
        running = node.start(f"head -c {40 * MIB} /dev/zero > $TIDEMILL_SCRATCH/f; echo up; {gate}")
        node.first_line(running)
        later = node.start("wc -c < data", snapshot=node.tree({"data": bytes(15 * MIB)}))
        assert node.hear("waits_for_room").key == later
        (tmp_path / "go").touch()
        assert [node.ending(key).exit_code for key in (running, later)] == [0, 0]


def test_a_full_rented_node_is_retired_and_its_jobs_succeed_elsewhere(booting_cloud, home):
    booting_cloud.sell_only("c6a.large")
    booting_cloud.disk_mib = 300
    pool = {"provider": "ec2", "region": "us-east-1", "max_nodes": 1, "instance_types": ["c6a.large"]}
    home.configure({"pools": {"aws": pool}})
    line = "mkdir -p ~/.cache && head -c 60000000 /dev/zero > ~/.cache/$TIDEMILL_INDEX"
    array = home.client.submit(line, array=8)

    eventually(lambda: len(booting_cloud.launched()) > 1, array.info, timeout_s=120)
    assert ended(home, array).members["succeeded"] == 8
    assert len(booting_cloud.launched()) <= 3
    assert len(booting_cloud.instances()) == 1
    assert "its disk is full" in home.log()
