"""A script written for EC2Cluster, on the booted plain image."""

import subprocess
import sys

import pytest

from tests.fleet.helpers import assert_all_returned
from tests.support.installed_wheels import installed_wheels
from tests.support.package_index import make_wheel
from tests.support.projects import use_index
from tidemill.client.environments.uv_program import run_uv

SCRIPT = """
import site, sys
site.addsitedir(sys.argv[1])  # Tidemill and what it needs, which the workers do without

import greeting
from distributed import Client
from tidemill.integrations.dask import TidemillCluster as EC2Cluster

with EC2Cluster(
    region="us-east-1", availability_zone="us-east-1b", instance_type="m6a.large", n_workers=1,
    filesystem_size=30, instance_tags={"team": "vision"}, security=True,
) as cluster, Client(cluster) as client:
    print(client.submit(lambda: greeting.__version__).result(), *client.nthreads().values())
"""


@pytest.mark.timeout(600)
def test_workers_get_whole_machines_and_the_scripts_own_packages(booting_cloud, rent, tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    cloud, home = booting_cloud, rent(booting_cloud, environment="auto", instance_types=["?6a.large"])
    cloud.packages.add(*installed_wheels("distributed"))
    cloud.packages.add(*(make_wheel(tmp_path, "greeting", version) for version in ("1.0", "2.0")))
    use_index(cloud.packages.index_url, tmp_path, monkeypatch)
    # The script's environment is not activated, and the project's file would give another.
    run_uv(["venv", "--python", sys.executable, "own"], tmp_path)
    run_uv(["pip", "install", "--python", "own", "distributed", "greeting==1.0"], tmp_path)
    home.write("requirements.txt", "greeting")
    home.write("script.py", SCRIPT)
    home.cli("status")

    command = [tmp_path / "own/bin/python", "script.py", distributed.__path__[0] + "/.."]
    done = subprocess.run(command, cwd=home.work, env=home.environ(), capture_output=True, text=True)
    assert done.stdout == "1.0 2\n", done.stderr
    (instance,) = cloud.launched()
    assert (instance.type, instance.zone, instance.tags["team"]) == ("m6a.large", "us-east-1b", "vision")
    assert instance.volumes[0].settings["VolumeSize"] == 30
    assert_all_returned(home, cloud)


def test_a_named_type_is_taken_whole_only_where_no_needs_are_stated_and_says_so(cloud, rent, caplog):
    pytest.importorskip("distributed")
    from tidemill.integrations.dask.arguments import read_arguments
    from tidemill.integrations.dask.machines import machine_options

    home = rent(cloud, instance_types=["m6a.large"])

    def options(**given):
        return machine_options(home.client, read_arguments({"instance_type": "m6a.large", **given}, None))

    for needs in ({"cpus": 1}, {"memory": "2GiB"}, {"gpus": 0}):
        assert options(**needs) == {"instance_type": "m6a.large", **needs}
    assert "whole" not in caplog.text
    assert options()["cpus"] == 2 and "a whole m6a.large, with 2 cpus, at $0." in caplog.text
    limited = options(worker_options={"memory_limit": "3GB"})
    assert (limited["cpus"], limited["memory"]) == (2, 3e9)
