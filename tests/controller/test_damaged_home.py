"""Accidents to the home itself: copies, moves, deletion, damage and a full disk."""

import os
import shutil
import signal

import pytest

from tests.support import eventually
from tests.support.homes import is_alive

GATED = "echo started; while [ ! -e {gate} ]; do sleep 0.05; done; echo done > result"
CLOUD = {"pools": {"cloud": {"provider": "ec2", "region": "us-east-1", "instance_types": ["c6a.large"]}}}


def stop_controller(home):
    pid = home.client.status().pid
    os.kill(pid, signal.SIGTERM)
    eventually(lambda: not is_alive(pid), "the controller's exit")


def start_gated(home):
    job_id = home.submit("--", GATED.format(gate=home.work / "gate"))
    eventually(lambda: "started" in home.cli("logs", job_id).stdout, "the job's start")
    return job_id


def rent(cloud, make_home, config=CLOUD):
    """A home with one machine."""
    cloud.sell_only("c6a.large")
    home = make_home(config)
    home.submit("--", "true")
    eventually(lambda: any(node.instance_id for node in home.client.nodes()), "a launch")
    return home


@pytest.fixture
def renting(cloud, make_home):
    return rent(cloud, make_home)


def copy_of(home, make_home):
    copy = make_home()
    shutil.copytree(home.path, copy.path, ignore=shutil.ignore_patterns("*.sock"), dirs_exist_ok=True)
    return copy


@pytest.mark.parametrize("first_command", [("status",), ("down", "--yes")])
def test_a_copied_home_leaves_the_originals_machines_alone(cloud, renting, make_home, first_command):
    original_id = renting.client.status().home_id
    stop_controller(renting)
    copy = copy_of(renting, make_home)
    copy.cli(*first_command)
    assert copy.json("status")["home_id"] != original_id
    assert "is a copy" in copy.json("show", "1")["reason"]
    assert copy.json("nodes") == []
    copy.cli("down", "--yes")
    assert [each.state for each in cloud.instances()] == ["running"]


def test_a_copied_home_leaves_the_originals_local_job_alone(home, make_home):
    job_id = start_gated(home)
    copy_of(home, make_home).cli("down", "--yes")
    home.write("gate")
    assert home.until(job_id, "succeeded", "failed").attempts == 1


def test_a_renamed_home_keeps_its_machines(cloud, renting):
    stop_controller(renting)
    renting.path = renting.path.rename(renting.path.with_name("renamed"))
    assert len(renting.json("down", "--yes")["terminated"]) == 1
    assert cloud.instances() == []


def test_with_a_damaged_store_and_config_down_still_works(cloud, renting):
    stop_controller(renting)
    (renting.path / "state.db").write_bytes(b"not a database" * 1000)
    refusal = renting.cli("status", code=1).stderr
    assert "damaged" in refusal and "Traceback" not in refusal
    renting.configure("pools: [")
    renting.cli("down", "--yes")
    assert (cloud.instances(), cloud.leftovers()) == ([], [])


def test_down_never_calls_machines_gone_for_want_of_a_file(cloud, renting):
    stop_controller(renting)
    (renting.path / "identity.json").rename(renting.work / "identity.json")
    assert "identity.json is missing" in renting.cli("down", "--yes", code=1).stderr
    (renting.work / "identity.json").rename(renting.path / "identity.json")
    (renting.path / "sites.json").unlink()
    renting.configure({"pools": {"here": {"provider": "local"}}})
    assert "--region" in renting.cli("down", "--yes", code=1).stderr
    renting.cli("down", "--yes", "--region", "us-east-1")
    assert cloud.instances() == []


def test_a_pool_that_left_the_config_stays_reachable_from_a_new_address(cloud, renting):
    stop_controller(renting)
    renting.configure({"pools": {"here": {"provider": "local"}}})
    cloud.my_address = "203.0.113.99"
    renting.cli("status")
    eventually(lambda: "203.0.113.99/32" in str(cloud.client().describe_security_groups()), "the new rule")


def test_the_controller_of_a_deleted_home_exits_with_its_jobs(home):
    start_gated(home)
    processes = home.processes()
    shutil.rmtree(home.path)
    eventually(lambda: not any(is_alive(process.pid) for process in processes), "their exit", timeout_s=60)


@pytest.mark.system
def test_a_full_disk_refuses_new_work_loses_none_and_lets_down_work(cloud, small_disk, make_home):
    cloud.sell_only("c6a.large")
    home, disk = make_home(), small_disk(400)
    home.path = disk.path / "home"
    home.configure(CLOUD)
    accepted = [home.submit("--", "true")]
    eventually(lambda: any(node.instance_id for node in home.client.nodes()), "a launch")
    disk.fill()
    refusal = home.cli("submit", "--no-workdir", "--array", "50000", "--", "true", code=1).stderr
    assert "Free some space" in refusal and "Traceback" not in refusal
    assert "Free some space" in home.json("status")["warnings"][0]
    disk.empty()
    accepted.append(home.submit("--", "true"))
    assert [row["id"] for row in home.json("jobs")] == accepted
    disk.fill()
    home.cli("down", "--yes")
    assert cloud.instances() == []
