"""A cloud without Ubuntu's parameters, the Pricing API or placement groups."""

import os
import socket
import subprocess
import sys

import pytest

from tests.providers.rig import EC2_POOL, Rig
from tests.support import eventually
from tests.support.quick import skip_if_quick


@pytest.fixture
def plain_moto(monkeypatch):
    skip_if_quick()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    environment = os.environ | {"MOTO_EC2_LOAD_DEFAULT_AMIS": "true"}
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            eventually(listens, "moto to listen", timeout_s=60)
            monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
            yield
        finally:
            server.kill()


def test_the_whole_cycle(plain_moto, tmp_path):
    settings = {"instance_types": ["c6a.large", "g5.xlarge"], "ssh_cidrs": ["203.0.113.7/32"], "efs": True}
    rig = Rig(
        tmp_path,
        EC2_POOL
        | settings
        | {"placement_group": "tight", "market": "spot-first", "launch_overrides": {"EbsOptimized": True}},
    )
    assert rig.offer(instance_type="c6a.large").hourly_usd == 0.0765
    ids = rig.launch(instance_type="c6a.large") + rig.launch(instance_type="g5.xlarge", market="spot")
    assert rig.states(ids) == dict.fromkeys(ids, "running")
    assert all(machine.address and machine.launch_id for machine in rig.provider.machines())
    assert rig.provider.console(ids[0]).host_keys == []
    rig.provider.refresh_access([rig.pool])
    rig.provider.terminate(ids)
    assert rig.states(ids) == dict.fromkeys(ids, "terminated")
    assert rig.provider.clean_up() == []
