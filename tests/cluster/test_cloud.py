"""Holds on the test cloud. It has no NFS server, so /efs is tested with a stand-in mount."""

import gzip
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import eventually
from tests.support.terminals import Terminal
from tidemill.cluster import LaunchError, UsageError

EXAMPLE = Path(__file__).parents[2] / "examples/cluster/launch.py"
POOL = {"provider": "ec2", "region": "us-east-1", "instance_types": ["c6a.*", "g5.*"], "max_nodes": 6}


def configure(home, cloud, **settings):
    cloud.sell_only("c6a.large", "c6a.xlarge", "g5.xlarge")
    home.configure({"pools": {"cloud": POOL | settings}})


def test_the_example_talks_over_private_addresses(booting_cloud, home):
    configure(home, booting_cloud)
    result = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, timeout=200)
    assert result.stdout.endswith(" adder: total 1999000\n"), result.stderr
    names = sorted(instance.tags["Name"] for instance in booting_cloud.launched())
    assert names == ["0.server.adder", "0.worker.adder", "1.worker.adder"]
    assert booting_cloud.instances() == []


def test_a_machine_is_attached_to_expires_and_comes_back_with_its_disk(booting_cloud, home, runs):
    cloud = booting_cloud
    configure(home, cloud, lease="8s")
    options = {"install_script": "echo once >>installs", "instance_type": "c6a.large", "idle_expiry": 3}
    job = runs(home, "life", **options).make_job("w")
    (instance,), (task,) = cloud.instances(), job.tasks
    assert (task.ip, task.instance.id) == (instance.private_ip, instance.id)
    job.wait_until_ready()
    facts = (task.public_ip, task.port, task.public_port, task.username, task.taskdir, task.logdir)
    assert facts == (instance.public_ip, 3000, 6006, "ubuntu", "/home/ubuntu", "/home/ubuntu/runs/life")
    task.run("export A=script; python -c 'import venv'; command -v pip")

    with Terminal(home, *task.connect_instructions.split()[1:], rows=30, columns=100) as terminal:
        assert "tmux attach" in task.connect_instructions
        terminal.type("", until="export A=script")
        terminal.enter("B=person; echo from-$A; stty size", until="29 100")
        assert task.run_and_capture_output("echo $B") == "person\n"
        terminal.type("\x02d")
        assert terminal.process.wait(30) == 0
    assert task.run_and_capture_output("tmux kill-server; echo $A") == "script\n"
    task.run(
        "until tmux capture-pane -p -t tidemill | grep -q from-script; do sleep 0.1; done", max_wait_sec=30
    )

    cloud.run(instance.id, "mv /usr/bin/tmux /root")
    job.detach()
    home.kill_controller()
    eventually(lambda: cloud.instances("stopped"), "the idle machine to stop by itself", timeout_s=90)
    with pytest.raises(UsageError, match=r"type c6a\.large, not c6a\.xlarge"):
        runs(home, "life").make_job("w", instance_type="c6a.xlarge")
    again = runs(home, "life", **options).make_job("w")
    assert again.tasks[0].file_read("installs") == "once\n"
    cloud.run(instance.id, "mkdir -p /efs && mount -t tmpfs -o mode=1777 none /efs")
    again.wait_until_ready()
    assert (again.logdir, again.connect_instructions) == ("/efs/runs/life", "tidemill ssh w.life --attach")
    again.stop()
    assert cloud.instances("stopped") == cloud.launched()
    runs(home, "life").terminate()
    assert (cloud.instances(), cloud.volumes()) == ([], [])


def test_launch_settings_reach_ec2(cloud, home, runs):
    configure(home, cloud)
    cloud.add_image("my-image-1")
    (image,) = cloud.client().describe_images(Filters=[{"Name": "name", "Values": ["my-image-1"]}])["Images"]
    disk = {"DeviceName": "/dev/sdf", "Ebs": {"VolumeSize": 77, "VolumeType": "gp2"}}
    with runs(home, "set", use_placement_group=True) as run:
        run.make_job(
            "worker",
            2,
            gpus=1,
            ami_name="my-image-*",
            availability_zone="us-east-1b",
            use_spot=True,
            ebs=[disk],
            user_data="#!/bin/bash\necho mine",
            linux_type="amazon",
            skip_efs_mount=False,
        )
        run.make_job("ps", cpus=4, monitoring=False)
        first, second, server = cloud.instances()
        assert [(each.type, each.market, each.zone) for each in (first, second, server)] == [
            *[("g5.xlarge", "spot", "us-east-1b")] * 2,
            ("c6a.xlarge", "on-demand", "us-east-1b"),
        ]
        assert (first.request["ImageId"], first.request["Monitoring"]) == (
            image["ImageId"],
            {"Enabled": True},
        )
        assert "Monitoring" not in server.request
        assert first.request["Placement"]["GroupName"] == server.request["Placement"]["GroupName"]
        assert 77 in [volume.settings["VolumeSize"] for volume in first.volumes]
        (file_system,) = cloud.client("efs").describe_file_systems()["FileSystems"]
        user_data = gzip.decompress(first.user_data).decode()
        assert all(part in user_data for part in ("echo mine", "=ec2-user", file_system["FileSystemId"]))
    assert cloud.instances() == []


def test_a_launch_that_fails_says_why_and_leaves_nothing(cloud, home, runs):
    configure(home, cloud)
    run = runs(home, instance_type="c6a.large", availability_zone="us-east-1a")
    with pytest.raises(UsageError, match="max_nodes is 6"):
        run.make_job("many", 7)
    with pytest.raises(UsageError, match="no-such-image"):
        run.make_job("image", ami_name="no-such-image")
    with pytest.raises(LaunchError, match=r"not ready within 2 s.*to boot.*No machine is left"):
        run.make_job("slow", ready_timeout=2).wait_until_ready()
    cloud.sell_out("c6a.large", left=1)
    with pytest.raises(LaunchError, match=r"sold out.*No machine is left"):
        run.make_job("two", 2, launch_timeout=1)
    assert cloud.instances() == home.client.nodes() == home.client.jobs(state=["queued", "running"]) == []

    cloud.restock()
    job = run.make_job("late", ready_timeout=3, availability_zone="us-east-1b")
    home.client.submit("true", pool=job.tasks[0].instance.node.pool)
    eventually(lambda: len(cloud.instances()) == 2, "a machine that the job does not hold")
    with pytest.raises(LaunchError, match=r"Its pool still has node-\d+, until idle"):
        job.wait_until_ready()
