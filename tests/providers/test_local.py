import os
import signal

import pytest

from tests.providers.rig import Rig
from tests.support.nodes import NodeRig, is_running
from tidemill.links.interface import LocalTarget
from tidemill.model.machines import Fault
from tidemill.providers.base import ProviderError
from tidemill.providers.gpus import gpu_model
from tidemill.providers.local.this_machine import usable_cpus


@pytest.fixture
def four_gpus(tmp_path, monkeypatch):
    stand_in = tmp_path / "nvidia-smi"
    stand_in.write_text("#!/bin/sh\nfor n in 1 2 3 4; do echo NVIDIA A10G, 23028; done")
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def local(tmp_path, **settings):
    return Rig(tmp_path, {"provider": "local", **settings})


def directory(rig, instance_id):
    return rig.provider.access(rig.pool, instance_id).local_directory


def test_the_offer_is_this_machine_unless_the_pool_says_otherwise(tmp_path, four_gpus):
    [offer] = local(tmp_path).offers()
    assert (offer.instance_type, offer.total_hourly_usd) == ("local", 0)
    assert offer.capacity.millicpus == usable_cpus() * 1000
    assert (offer.capacity.milligpus, offer.capacity.gpu_model) == (4000, "A10G")
    assert offer.capacity.gpu_memory_bytes == 24 << 30
    assert local(tmp_path, cpus=3, memory="1GiB", gpus=0).offer().capacity[:3] == (3000, 1 << 30, 0)


@pytest.mark.parametrize(
    ("name", "model"),
    [("Tesla T4", "T4"), ("NVIDIA A100-SXM4-40GB", "A100"), ("NVIDIA GeForce RTX 4090", "RTX4090")],
)
def test_models_are_named_as_in_the_cloud(name, model):
    assert gpu_model(name) == model


def test_nodes_never_share_a_gpu(tmp_path, four_gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1,0")
    rig = local(tmp_path, gpus=1)
    nodes = rig.launch(2) + rig.launch(2)
    assert [(directory(rig, node) / "gpus").read_text() for node in nodes] == ["3", "1", "0"]
    with pytest.raises(ProviderError) as refusal:
        rig.launch()
    assert refusal.value.failure.fault == Fault.SOLD_OUT
    rig.provider.terminate(nodes[1:2])
    assert (directory(rig, rig.launch()[0]) / "gpus").read_text() == "1"


def test_a_token_launches_once(tmp_path):
    rig = local(tmp_path, gpus=0)
    parameters = rig.prepare(2)
    first, second = machines = rig.provider.launch(parameters)
    assert (first.address, first.launch_id) == ("127.0.0.1", parameters["launch_id"])
    rig.restart()
    assert rig.provider.launch(parameters) == rig.provider.machines() == machines
    rig.provider.terminate(["../unknown", first.instance_id])
    assert rig.states(["x"]) == {
        first.instance_id: "terminated",
        second.instance_id: "running",
        "x": "terminated",
    }
    with pytest.raises(ProviderError) as refusal:
        rig.provider.launch(parameters)
    assert refusal.value.failure.fault == Fault.SPENT_TOKEN
    assert rig.provider.clean_up() == [f"the local node {second.instance_id}"]


@pytest.mark.parametrize("daemon", ["alive", "killed"])
def test_terminating_ends_the_daemon_and_its_jobs(tmp_path, daemon):
    rig = local(tmp_path, gpus=0)
    [instance_id] = rig.launch()
    folder = directory(rig, instance_id)
    with NodeRig(tmp_path, LocalTarget(folder), setup=f"sleep 60 & echo $! > {tmp_path}/server") as node:
        node.connect()
        job_pid = int(node.first_line(node.start("trap '' TERM; echo $$; sleep 60", grace_s=0.1)))
        daemon_pid = int((folder / "agent.lock").read_text())
        server_pid = int((tmp_path / "server").read_text())
        assert is_running(server_pid)
        if daemon == "killed":
            node.disconnect()
            os.kill(daemon_pid, signal.SIGKILL)
        rig.provider.terminate([instance_id])
        assert not any(map(is_running, (job_pid, daemon_pid, server_pid)))
        assert (rig.states(), rig.provider.clean_up()) == ({instance_id: "terminated"}, [])
        assert [path.name for path in folder.parent.iterdir()] == [f"{instance_id}.terminated"]
