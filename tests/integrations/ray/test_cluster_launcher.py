"""The real `ray` command, on machines that boot, with the file that `tidemill import` prints."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import eventually, require
from tests.support.installed_wheels import installed_wheels
from tidemill import __version__

PATIENCE_S = 400
pytestmark = pytest.mark.timeout(3 * PATIENCE_S)
# The head has the plain image and no setup. The worker has the GPU image, and makes an environment.
CLUSTER = """\
cluster_name: lab
max_workers: 1
idle_timeout_minutes: 0.05
provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false
  key_pair: {key_name: lab}
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config: {InstanceType: m6a.large}
  gpu:
    resources: {CPU: 1}
    node_config:
      InstanceType: g5.xlarge
      InstanceMarketOptions: {MarketType: spot, SpotOptions: {MaxPrice: 0.9}}
worker_setup_commands:
  - python3 -m venv --without-pip ~/own
head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; AUTOSCALER_UPDATE_INTERVAL_S=1 AUTOSCALER_NODE_SSH_INTERVAL_S=1 PYTHONPATH=/nowhere
    ray start --head --port=6379 --include-dashboard=false
    --object-store-memory=100000000 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - source ~/own/bin/activate && ray stop
  - source ~/own/bin/activate && ray start --address=$RAY_HEAD_IP:6379 --object-store-memory=100000000
"""
SCRIPT = """\
import sys, ray
ray.init(address="auto")
print("ran in", ray.get(ray.remote(num_gpus=1)(lambda: sys.prefix).remote()))
"""


class Laptop:
    def __init__(self, cloud, folder):
        self.cloud, self.folder = cloud, folder
        # ssh finds its config by the user's entry in /etc/passwd, whatever HOME says.
        # Ray shares connections by address, and another test's cloud has the same addresses.
        ssh = f"{shutil.which('ssh')} -F /dev/null -o ControlPath=none"
        (folder / "ssh").write_text(f'#!/bin/sh\nexec {ssh} "$@"\n')
        (folder / "ssh").chmod(0o755)
        path = os.pathsep.join([str(folder), str(Path(sys.executable).parent), os.environ["PATH"]])
        self._env = os.environ | {"PATH": path, "HOME": str(folder), "TMPDIR": str(folder)}
        self._env["AUTOSCALER_NODE_SSH_INTERVAL_S"] = "1"

    def run(self, *words, code=0):
        with (self.folder / "output").open("w+", errors="replace") as output:
            settings = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            done = subprocess.run(words, cwd=self.folder, env=self._env, timeout=PATIENCE_S, **settings)
            output.seek(0)
            text = output.read()
        assert done.returncode == code, text[-6000:]
        return text

    def switch(self, text):
        (self.folder / "old.yaml").write_text(text)
        self.run("sh", "-c", "tidemill import ray old.yaml --provider-yaml >cluster.yaml")


@pytest.fixture
def laptop(booting_cloud, tmp_path):
    require(shutil.which("rsync") and shutil.which("ssh"), "`ray up` needs rsync and ssh")
    booting_cloud.dpkg_lock_s = 2
    booting_cloud.sell_only("m6a.large", "g5.xlarge")
    booting_cloud.packages.add(*installed_wheels("ray[default]", "botocore"))
    return Laptop(booting_cloud, tmp_path)


def test_an_imported_file_goes_up_scales_and_goes_down(laptop):
    cloud = laptop.cloud
    laptop.switch(CLUSTER)
    assert "the autoscaler is running" in laptop.run("ray", "up", "--yes", "cluster.yaml")
    (head,) = cloud.instances()
    assert head.request["KeyName"] == "lab"
    assert "Tidemill " + __version__ in laptop.run(
        "ray",
        "exec",
        "cluster.yaml",
        "python -c 'import tidemill; print(\"Tidemill\", tidemill.__version__)'",
    )

    (laptop.folder / "script.py").write_text(SCRIPT)
    assert "ran in /home/ubuntu/own" in laptop.run("ray", "submit", "cluster.yaml", "script.py")
    _, worker = cloud.launched()
    assert (worker.type, worker.max_price) == ("g5.xlarge", 0.9)
    eventually(lambda: cloud.instances() == [head], "the idle worker to end", timeout_s=PATIENCE_S)

    cloud.fail("RunInstances", "UnauthorizedOperation", times=None)
    refused = laptop.run("ray", "up", "--yes", "--restart-only", "cluster.yaml", code=1)
    assert "this head cannot scale: it may not launch node type gpu" in refused

    laptop.run("ray", "down", "--yes", "cluster.yaml")
    eventually(lambda: not cloud.instances(), "every machine to end")
    assert cloud.volumes() == []
