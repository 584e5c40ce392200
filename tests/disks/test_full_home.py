"""The home's own disk fills up."""

import time

import pytest

from tests.support import eventually
from tests.support.disks import MIB
from tests.support.homes import LOCAL_CONFIG
from tests.support.nodes import NodeRig
from tidemill.controller.home.home_disk import DOWN_FILE, RESERVE_FILE
from tidemill.links import blob_transfers, space

pytestmark = pytest.mark.system

CLOUD = {"pools": {"aws": {"provider": "ec2", "region": "us-east-1", "instance_types": ["c6a.large"]}}}


@pytest.fixture
def apart(small_home, small_disk):
    """A home with 60 MiB, whose node has a disk of its own, as a rented one has."""
    home, disk = small_home(60, LOCAL_CONFIG)
    small_disk(300, home.path / "local")
    return home, disk


def submit(home, command, *options):
    return home.client.job(home.submit("--no-workdir", *options, "--", "sh", "-c", command))


def waiting(job):
    return eventually(lambda: "no room" in (reason := job.info().reason or "") and reason, job.info)


def bytes_written(pid):
    with open(f"/proc/{pid}/io") as file:
        return int(dict(line.split(": ") for line in file)["wchar"])


def test_a_result_that_does_not_fit_waits_on_its_node_and_is_fetched_once(apart):
    home, disk = apart
    disk.fill(leaving_mib=25)
    job = submit(home, f"head -c {30 * MIB} /dev/urandom > big; cksum < big")
    assert "results wait on node-1" in waiting(job)
    assert any("30 MiB" in warning and "job 1" in warning for warning in home.json("status")["warnings"])
    assert submit(home, "echo small > small").wait(30).state == "succeeded"
    time.sleep(1.5)  # in which a link that kept trying would have tried
    assert bytes_written(home.client.status().pid) < 15 * MIB

    home.kill_controller()
    waiting(job)
    disk.empty()

    assert (job.wait(30).state, job.info().attempts) == ("succeeded", 1)
    assert bytes_written(home.client.status().pid) < 45 * MIB
    job.fetch(home.work)
    assert (home.work / "big").stat().st_size == 30 * MIB
    eventually(lambda: not home.client.status().warnings, home.client.status)


def test_run_says_why_it_waits(apart):
    home, disk = apart
    disk.fill(leaving_mib=15)
    run = home.start("run", "--", "sh", "-c", f"head -c {20 * MIB} /dev/urandom > big")
    assert any("the home's disk has no room for 20 MiB" in line for line in run.stderr)
    disk.empty()
    assert run.wait(60) == 0
    assert (home.work / "big").stat().st_size == 20 * MIB


def test_a_log_waits_too_and_a_cancel_gives_up_what_does_not_fit(apart):
    home, disk = apart
    disk.fill(leaving_mib=12)
    logger = submit(home, "seq 2000000")
    cancelled = submit(home, f"head -c {20 * MIB} /dev/zero > big")
    waiting(logger), waiting(cancelled)
    assert disk.free_mib > 4

    home.cli("cancel", "--wait", cancelled.id)
    assert cancelled.state == "cancelled"
    disk.empty()

    assert logger.wait(30).state == "succeeded"
    assert logger.logs().split() == [str(number) for number in range(1, 2000001)]


def test_under_a_quota_a_refused_transfer_is_not_repeated_until_it_fits(small_disk, tmp_path, monkeypatch):
    """A quota refuses writes on a disk whose figures show room, so here the figures are made to."""
    disk, transfers, receive = small_disk(40, tmp_path / "blobs"), [], blob_transfers.receive_blobs
    monkeypatch.setattr(space, "free_and_total_bytes", lambda path: (1 << 40, 1 << 41))
    monkeypatch.setattr(
        blob_transfers, "receive_blobs", lambda *given: transfers.append(1) or receive(*given)
    )
    disk.fill(leaving_mib=10)
    with NodeRig(tmp_path) as node:
        node.connect()
        key = node.start(f"head -c {20 * MIB} /dev/zero > big")
        node.hear("waits_for_room")
        time.sleep(2 * space.FIRST_TRIAL_S)
        disk.empty()
        assert len(node.files(node.ending(key).outputs)["big"]) == 20 * MIB
    assert (len(transfers), node.heard["lost"]) == (3, [])  # the manifest, the refused try, and the good one


def test_with_no_controller_a_command_gives_its_answer_or_the_cause(small_home):
    home, disk = small_home(100, LOCAL_CONFIG)
    assert submit(home, "echo hello").wait(30).state == "succeeded"
    home.cli("down", "--yes")
    disk.fill()
    assert home.cli("logs", 1).stdout == "hello\n"
    assert any("is full" in warning for warning in home.json("status")["warnings"])
    home.write("new", "text")
    assert "Free some space" in home.cli("submit", "--", "true", code=2).stderr

    home.cli("down", "--yes")
    disk.fill()  # takes the reserve too
    assert f"the disk of {home.path} is full" in home.cli("logs", 1, code=1).stderr


@pytest.mark.parametrize("has_controller", [True, False])
def test_down_lasts_though_nothing_could_be_recorded(cloud, small_home, has_controller):
    cloud.sell_only("c6a.large")
    home, disk = small_home(100, CLOUD)
    job = submit(home, "true", "--array", "2000", "--cpus", "2")
    eventually(
        lambda: cloud.instances() and all(node.instance_id for node in home.client.nodes()), "launches"
    )
    if not has_controller:
        home.kill_controller()
    (home.path / RESERVE_FILE).write_bytes(b"")
    disk.fill()
    disk.use_up_inodes()

    home.cli("down", "--yes")
    launched = len(cloud.launched())
    assert (home.path / DOWN_FILE).exists()
    disk.empty()

    assert home.json("status")["jobs"]["cancelled"] == 2000
    eventually(lambda: not home.client.nodes(), home.client.nodes)
    assert (len(cloud.launched()), cloud.instances()) == (launched, [])
    later = submit(home, "true")
    home.kill_controller()
    assert (later.state, job.info().members["cancelled"]) == ("queued", 2000)
