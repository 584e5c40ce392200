"""`down` says what it waits for, and nothing is rented after it until there is a job."""

import pytest

from tests.fleet.helpers import wait_for
from tests.support import eventually
from tidemill.controller.home.home_disk import DOWN_FILE

POOL = {"provider": "ec2", "region": "us-east-1", "instance_types": ["c6a.large"], "min_nodes": 2}


@pytest.fixture
def warm_home(cloud, home):
    cloud.sell_only("c6a.large")
    home.configure({"pools": {"aws": POOL}})
    wait_for(home, lambda: home.client.status() and len(cloud.instances("running")) == 2, "two warm machines")
    return home


def test_looking_rents_nothing_and_a_job_brings_min_nodes_back(cloud, warm_home):
    home = warm_home
    home.cli("down", "--yes")

    home.cli("cost")
    home.cli("submit", "--dry-run", "--", "true")  # so the pool's prices are known, and it could rent
    home.cli("submit", "--cpus", "999", "--", "true", code=2)
    assert "min_nodes" in home.json("status")["warnings"][0]
    assert (len(cloud.launched()), home.json("nodes")) == (2, [])

    home.submit("--", "true")
    wait_for(home, lambda: len(cloud.instances()) == 2, "the warm machines")
    assert not home.client.status().warnings


def test_a_retry_of_nothing_rents_nothing(home):
    home.cli("run", "--", "true")
    home.cli("down", "--yes")
    home.cli("retry", "1", code=None)
    assert (home.path / DOWN_FILE).exists()


def test_serve_in_the_foreground_keeps_min_nodes(cloud, warm_home):
    warm_home.cli("down", "--yes")
    warm_home.start("serve")
    eventually(lambda: len(cloud.instances()) == 2, "the warm machines", timeout_s=60)


@pytest.mark.parametrize("has_controller", [True, False])
def test_down_names_the_machines_that_it_waits_for(cloud, warm_home, has_controller):
    if not has_controller:
        warm_home.kill_controller()
    cloud.stopping_s = 300
    slow = cloud.instances()[0].id

    down = warm_home.start("down", "--yes")
    line = next(line for line in down.stderr if "shutting-down" in line)

    assert "waiting for 2 machines to end" in line and slow in line
    cloud.advance(300)
    assert down.wait(60) == 0
