"""A lab of two machines that boot, where the login has no sudo, and one is behind a jump host."""

import os
import sys

import pytest

from tests.engines.helpers import PATIENCE_S
from tests.engines.test_rented import SPREAD
from tests.support import network_guard
from tests.support.environment import GUARD_FOLDER
from tests.support.package_index import make_wheel
from tests.support.projects import use_index
from tests.testcloud.machines.network import TEST_NETWORK

SYSTEM = "dpkg -l | sha256sum; ss -Htuln; find /etc /usr /opt -xdev -newer /home/ada/.ssh/authorized_keys"


@pytest.mark.timeout(4 * PATIENCE_S)
def test_from_init_to_down(booted_lab, home, tmp_path, monkeypatch):
    from tidemill.integrations.dask import TidemillCluster

    cloud = booted_lab.cloud
    cloud.shared_folders = {sys.prefix, sys.base_prefix, os.path.dirname(GUARD_FOLDER)} - {"/usr"}
    hosts = gateway, box = booted_lab.boot("gateway", "gpu-box", with_gpu=["gpu-box"])
    cloud.packages.add(make_wheel(tmp_path, "tiny", "1.5"))
    use_index(cloud.packages.index_url, tmp_path, monkeypatch)
    untouched = [host.run(SYSTEM) for host in hosts]

    home.cli("init", "ssh", "gateway", "gpu-box", "--ssh-config", booted_lab.ssh.config)
    findings = home.json("doctor")["findings"]
    assert "1 A10G GPU of 24 GiB" in next(each for each in findings if each["check"] == "gpu-box")["message"]

    home.write("requirements.txt", "tiny")
    program = (
        "import os, tiny; print(tiny.__version__, os.environ['CUDA_VISIBLE_DEVICES'], os.environ['USER'])"
    )
    assert home.cli("run", "--gpus", "A10G", "--", "python", "-c", program).stdout == "1.5 0 ada\n"
    assert [host.run(SYSTEM) for host in hosts] == untouched

    in_container = ["run", "--image", cloud.registry.busybox, "--", "id", "-u"]
    assert "no Docker or Podman" in home.cli(*in_container, code=2).stderr
    box.run("usermod -aG docker ada")
    assert "--image runs on Docker" in home.cli("doctor").stdout
    assert home.cli(*in_container).stdout == box.run("id -u ada")

    box.run("echo 127.0.1.1 $(hostname) >>/etc/hosts")
    gang = home.cli("run", "--nodes", "2", "echo $TIDEMILL_ADDRESS=$GLOO_SOCKET_IFNAME").stdout
    assert set(gang.split()) == {f"{gateway.address}=", f"{box.address}=eth0"}

    for host in hosts:
        host.run("chmod o+x /root")  # where the lent Python may lie
    env = {
        "PATH": f"{os.path.dirname(sys.executable)}:{os.defpath}",
        "PYTHONPATH": GUARD_FOLDER,
        network_guard.TEST_HOSTS_VARIABLE: TEST_NETWORK,
    }
    options = {"memory": "2GiB", "env": env, "environment": "none"}
    job = home.client.submit(["python", "-c", SPREAD], engine="ray", nodes=2, **options).wait(2 * PATIENCE_S)
    assert job.logs("stdout", rank=0).split() == sorted([gateway.address, box.address]), job.info()
    with TidemillCluster(2, **options) as cluster, cluster.get_client() as client:
        cluster.wait_for_workers(2, timeout=PATIENCE_S)
        assert client.submit(os.getuid).result() == int(box.run("id -u ada"))

    home.cli("down", "--yes")
    assert [host.run("pgrep -u ada python; ls -A ~ada/.tidemill-agents", check=False) for host in hosts] == [
        "",
        "",
    ]
    assert len(cloud.instances("running")) == 2
