"""Test machines boot, stop and are fenced in as real ones are."""

import asyncio
import gzip
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import asyncssh
import psutil
import pytest

from tests.support import eventually, require
from tests.support.package_index import make_wheel
from tests.testcloud.machines.network import GATEWAY
from tests.testcloud.test_api import SPOT, launch

GPU_IMAGE = (
    "resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id"
)
USER_DATA = gzip.compress(b"#!/bin/sh\necho ran >> /var/tmp/user-data\n")
TOKEN = "curl -s -X PUT -H 'X-aws-ec2-metadata-token-ttl-seconds: 60' $URL/latest/api/token"
NOTICE = f"""URL=$AWS_EC2_METADATA_SERVICE_ENDPOINT
curl -s -H "X-aws-ec2-metadata-token: $({TOKEN})" $URL/latest/meta-data/spot/instance-action"""


def answers(address, timeout_s=0.3):
    try:
        with socket.create_connection((address, 22), timeout_s) as connection:
            return connection.recv(4) == b"SSH-"
    except TimeoutError:
        return False


def admit(ec2, group, **source):
    ec2.authorize_security_group_ingress(
        GroupId=group, IpPermissions=[{"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, **source}]
    )


def ssh_as_pinned(cloud, instance, key_file):
    """A function that runs a command over SSH, trusting only the host keys on the console."""
    console = cloud.client().get_console_output(InstanceId=instance.id)["Output"]
    block = console.partition("BEGIN SSH HOST KEY KEYS-----")[2].partition("-----END")[0]
    keys = [asyncssh.import_public_key(line.strip()) for line in block.strip().splitlines() if line.strip()]

    async def run(command):
        options = {
            "username": "ubuntu",
            "client_keys": [key_file],
            "known_hosts": (keys, [], []),
            "config": None,
        }
        async with asyncssh.connect(instance.public_ip, agent_path=None, **options) as connection:
            return (await connection.run(command, check=True)).stdout

    return lambda command: asyncio.run(run(command))


def test_machines_from_launch_to_termination(booting_cloud, tmp_path):
    cloud, ec2, key_file = booting_cloud, booting_cloud.client(), tmp_path / "key"
    key_file.write_text(ec2.create_key_pair(KeyName="key", KeyType="ed25519")["KeyMaterial"])
    group = ec2.create_security_group(GroupName="g", Description="g")["GroupId"]
    settings = {"KeyName": "key", "SecurityGroupIds": [group], "MetadataOptions": {"HttpTokens": "required"}}
    launch(ec2, UserData=USER_DATA, **settings)
    launch(ec2, InstanceType="g5.xlarge", ImageId=GPU_IMAGE, **SPOT, **settings)
    plain, spot = cloud.instances()
    cloud.wait_until_booted(plain.id)
    cloud.wait_until_booted(spot.id)

    assert not answers(plain.public_ip)
    admit(ec2, group, IpRanges=[{"CidrIp": f"{cloud.my_address}/32"}])
    ssh = ssh_as_pinned(cloud, plain, key_file)
    assert ssh("sudo cat /var/tmp/user-data; head -1 /proc/meminfo") == "ran\nMemTotal: 4026531 kB\n"
    assert ssh("curl -s $AWS_ENDPOINT_URL/my-address") == cloud.my_address + "\n"
    assert not answers(plain.private_ip)

    greeting = f"timeout %s bash -c 'head -c 4 </dev/tcp/{plain.private_ip}/22'"
    assert cloud.run(spot.id, greeting % 0.3, check=False) == ""
    admit(ec2, group, UserIdGroupPairs=[{"GroupId": group}])
    assert cloud.run(spot.id, greeting % 10) == "SSH-"

    first_address = cloud.my_address
    for break_it, mend_it in [
        (cloud.cut_link, cloud.restore_link),
        (cloud.freeze, cloud.thaw),
        (lambda _: cloud.change_my_address("198.51.100.4"), lambda _: cloud.change_my_address(first_address)),
    ]:
        break_it(plain.id)
        assert not answers(plain.public_ip)
        mend_it(plain.id)
        assert answers(plain.public_ip, timeout_s=10)

    on_spot = ssh_as_pinned(cloud, spot, key_file)
    assert on_spot("nvidia-smi --query-gpu=index,name --format=csv,noheader") == "0, NVIDIA A10G\n"
    assert on_spot(NOTICE) == ""
    cloud.reclaim(spot.id, notice_s=120)
    assert json.loads(on_spot(NOTICE))["action"] == "terminate"
    cloud.advance(120)

    old_address = plain.public_ip
    cloud.run(plain.id, "poweroff", check=False)
    eventually(lambda: (plain.state, spot.state) == ("stopped", "terminated"))
    assert plain.reason[0] == "Client.InstanceInitiatedShutdown"
    ec2.start_instances(InstanceIds=[plain.id])
    cloud.wait_until_booted(plain.id)
    assert float(ssh("cut -d ' ' -f 1 /proc/uptime")) < cloud.now() - plain.launched_at + 2
    assert not answers(old_address)
    assert ssh("cat /var/tmp/user-data") == "ran\n"
    ec2.terminate_instances(InstanceIds=[plain.id])
    eventually(lambda: not cloud.instances())


def test_the_images_are_no_kinder_than_the_real_ones(booting_cloud, tmp_path):
    cloud, ec2 = booting_cloud, booting_cloud.client()
    cloud.dpkg_lock_s = 600
    cloud.packages.add(make_wheel(tmp_path, "tiny"))
    (plain,) = launch(ec2, InstanceType="g5.xlarge")
    (gpu,) = launch(ec2, InstanceType="g5.xlarge", ImageId=GPU_IMAGE)
    cloud.wait_until_booted(plain)
    cloud.wait_until_booted(gpu)

    def refusal(machine, script):
        return cloud.run(machine, f"! {script} 2>&1")

    assert cloud.run(plain, "which pip pip3 docker podman nvidia-smi", check=False) == ""
    assert "ensurepip is not" in refusal(plain, "python3 -m venv /tmp/env")
    assert "Could not get lock" in refusal(plain, "apt-get update")
    assert "Could not get lock" in refusal(plain, "apt-get install hello")
    assert "externally-managed-environment" in refusal(gpu, "pip install tiny")
    assert "permission denied" in refusal(gpu, "runuser -u ubuntu docker ps")

    container = f"docker run --rm --network=host --user=1000 {cloud.registry.python}"
    assert "getpwuid()" in refusal(gpu, f"{container} python -c 'import getpass; getpass.getuser()'")
    install = f"/tmp/env/bin/pip install --trusted-host {GATEWAY} -i {cloud.packages.index_url} tiny"
    assert "installed tiny-1.0" in cloud.run(gpu, f"{container} sh -c 'python -m venv /tmp/env; {install}'")


CRASHING_TEST = """
import subprocess, time
from tests.testcloud.booting import BootingCloud
from tests.testcloud.test_api import launch
cloud = BootingCloud()
(instance_id,) = launch(cloud.client())
cloud.entry_prefix(instance_id)
print(cloud._network.cgroup, subprocess.Popen([*cloud.prefix, "sleep", "200"]).pid, flush=True)
time.sleep(200)
"""


@pytest.mark.system
def test_a_killed_test_leaves_nothing_behind():
    from tests.testcloud.booting import missing_needs

    require(not missing_needs(), missing_needs())
    root = Path(__file__).parents[2]
    with subprocess.Popen(
        [sys.executable, "-c", CRASHING_TEST], stdout=subprocess.PIPE, text=True, cwd=root
    ) as test:
        cgroup, pid = test.stdout.readline().split()
        on_laptop = psutil.Process(int(pid))
        eventually(lambda: on_laptop.name() == "sleep")
        assert os.path.exists(cgroup)
        test.send_signal(signal.SIGKILL)
    eventually(lambda: not os.path.exists(cgroup), "the machines' cgroup to go")
    eventually(lambda: not on_laptop.is_running() or on_laptop.status() == psutil.STATUS_ZOMBIE)
