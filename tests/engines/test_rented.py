"""The engines on machines that boot, with this Python lent to them."""

import os
import sys

import pytest

from tests.engines import helpers
from tests.engines.helpers import NO_REQUESTS_WARNING, PATIENCE_S
from tests.support import eventually, network_guard
from tests.support.environment import GUARD_FOLDER
from tests.testcloud.machines.network import TEST_NETWORK

pytest.importorskip("ray")
pytest.importorskip("distributed")
pytestmark = [pytest.mark.system, pytest.mark.timeout(4 * PATIENCE_S)]

POOL = {"provider": "ec2", "region": "us-east-1", "instance_types": ["m6a.large"], "max_nodes": 2}
SPREAD = """
import ray
ray.init()
place = ray.remote(lambda: ray.util.get_node_ip_address())
nodes = [{f"node:{node['NodeManagerAddress']}": 0.1} for node in ray.nodes()]
print(*sorted(ray.get([place.options(resources=node).remote() for node in nodes])))
"""


def test_ray_spans_two_machines_and_a_dask_cluster_is_reached_from_outside(booting_cloud, home):
    from tidemill.integrations.dask import TidemillCluster

    cloud = booting_cloud
    cloud.shared_folders = {sys.prefix, sys.base_prefix, os.path.dirname(GUARD_FOLDER)} - {"/usr"}
    cloud.sell_only("m6a.large")
    # The lent Python may lie in root's home.
    home.configure({"pools": {"cloud": POOL | {"setup": "sudo chmod o+x /root"}}})
    env = {
        "PATH": f"{os.path.dirname(sys.executable)}:{os.defpath}",
        "PYTHONPATH": GUARD_FOLDER,
        network_guard.TEST_HOSTS_VARIABLE: TEST_NETWORK,
        **NO_REQUESTS_WARNING,
    }
    options = {"cpus": 2, "memory": "4GiB", "env": env}

    job = home.client.submit(["python", "-c", SPREAD], engine="ray", nodes=2, **options).wait(2 * PATIENCE_S)
    addresses = sorted(instance.private_ip for instance in cloud.instances())
    assert job.logs().split() == addresses, job.info()

    with TidemillCluster(2, **options) as cluster, cluster.get_client() as client:
        cluster.wait_for_workers(2, timeout=PATIENCE_S)
        assert sorted(worker["host"] for worker in cluster.workers.values()) == addresses
        data = client.scatter(b"only copy", workers=["1-0"])
        cluster.scale(1)
        eventually(lambda: helpers.exit_codes(cluster.job)[1] == 0, "the drain", timeout_s=PATIENCE_S)
        assert data.result() == b"only copy"
    assert (cluster.job.state, len(cloud.launched())) == ("succeeded", 2)
