"""What the autoscaler rents, judged by the test cloud."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

from tests.integrations.clearml.rig import AGENT_ENV, autoscaler_file
from tests.integrations.clearml.stand_in import ACCESS_KEY, SECRET_KEY, StandIn
from tests.support import eventually
from tests.support.projects import repack
from tests.testcloud.machines.network import GATEWAY

EXAMPLE = Path(__file__).parents[3] / "examples/clearml/aws_autoscaler.yaml"


def rented(cloud):
    return Counter((instance.type, instance.market) for instance in cloud.launched())


def test_the_example_rents_a_machine_for_each_task_in_order_and_only_once(cloud, rig, clearml, home):
    cloud.sell_only("g5.xlarge", "c6a.large")
    clearml.enqueue("training", count=3)
    first = rig.start(EXAMPLE)
    rig.until(lambda: len(cloud.launched()) == 3, "three machines")
    assert rented(cloud) == {("g5.xlarge", "spot"): 2, ("g5.xlarge", "on-demand"): 1}
    assert {instance.tags["team"] for instance in cloud.launched()} == {"vision"}

    first.kill()
    first.wait()
    home.kill_controller()
    clearml.enqueue("training", count=5)  # over the caps
    clearml.enqueue("reports")
    second = rig.start(EXAMPLE)
    rig.until(lambda: len(cloud.launched()) == 4, "the other queue's machine")
    assert rented(cloud)["c6a.large", "on-demand"] == 1
    assert len(home.client.jobs()) == 4

    plan = home.json(*rig.arguments(EXAMPLE), "--dry-run", env=clearml.env)
    assert [(line["workers"], line["would_start"]) for line in plan["resources"]] == [(2, 0), (1, 0), (1, 0)]
    home.cli("down", "--yes")
    assert second.wait(30) == 0
    assert cloud.leftovers() == []
    assert len(cloud.launched()) == 4


def test_a_sold_out_resource_is_passed_over_and_the_next_is_launched_as_the_file_says(
    cloud, rig, clearml, home
):
    cloud.sell_only("m6a.large", "c6a.large")
    cloud.sell_out("m6a.large")
    cloud.client("ec2").create_key_pair(KeyName="team-key")
    second = {
        "instance_type": "c6a.large",
        "availability_zone": "us-east-1b",
        "key_name": "team-key",
        "ebs_device_name": "/dev/sda1",
        "ebs_volume_size": 120,
        "ami_id": cloud.add_image("team-image").id_in("us-east-1"),
    }
    file = autoscaler_file(
        {"q": [["first", 5], ["second", 5]]},
        {"first": {"instance_type": "m6a.large"}, "second": second},
        conf="sdk.aws.s3.secret = conf-s3cr3t",
        script="echo script-s3cr3t",
        git_pass="git-s3cr3t",
        cloud_credentials_key="testing",
        cloud_credentials_secret="aws-s3cr3t",
    )
    rig.start(file)
    clearml.enqueue("q", count=2)
    rig.until(lambda: len(cloud.launched()) == 2 and len(rig.events("cancelled")) == 2, "the second resource")

    assert "sold out" in rig.events("stalled")[0]["message"]
    for instance in cloud.launched():
        assert (instance.type, instance.zone) == ("c6a.large", "us-east-1b")
        assert (instance.request["KeyName"], instance.request["ImageId"]) == ("team-key", second["ami_id"])
        assert instance.volumes[0].settings["VolumeSize"] == 120
    public = [
        *(f"{instance.user_data}{instance.request}" for instance in cloud.launched()),
        *(home.client.jobs(), home.client.status(), home.log(), rig.events()),
    ]
    assert not [secret for secret in ("s3cr3t", ACCESS_KEY) if secret in str(public)]


def test_a_worker_that_never_comes_up_is_given_up_and_its_machine_returned(cloud, rig, clearml):
    cloud.sell_only("c6a.large")
    rig.start(autoscaler_file({"q": [["small", 1]]}, max_spin_up_time_min=0.03))
    clearml.enqueue("q")
    rig.until(lambda: rig.events("failed"), "the failure")
    clearml.queue("q")["entries"].clear()

    rig.until(lambda: cloud.launched() and not cloud.instances(), "the machine to be terminated")


SCRIPT = """
import json, sys
import boto3
from tidemill.integrations.clearml import AutoScaler, AWSDriver, ScalerConfig

class Driver(AWSDriver):
    def spin_up_worker(self, resource, prefix, queue, task_id):
        if queue == "rented":
            return super().spin_up_worker(resource, prefix, queue, task_id)
        reply = boto3.client("ec2", **self.creds()).run_instances(
            ImageId=resource["ami_id"], InstanceType=resource["instance_type"], MinCount=1, MaxCount=1,
            UserData=self.gen_user_data(prefix, queue, task_id),
        )
        return reply["Instances"][0]["InstanceId"]

    def spin_down_worker(self, instance_id):
        print(instance_id, flush=True)
        super().spin_down_worker(instance_id)

conf = json.loads(sys.argv[1])
AutoScaler(ScalerConfig.from_config(conf), Driver.from_config(conf)).start()
"""


def test_machines_install_the_agent_run_a_task_as_root_and_are_returned(booting_cloud, home, tmp_path):
    """Tidemill rents one, and a subclass launches the other by itself."""
    cloud, clearml = booting_cloud, StandIn()
    cloud.sell_only("c6a.large")
    repack("clearml-agent", tmp_path)
    cloud.packages.add(tmp_path)
    # The machines reach nothing but this cloud's own router.
    clearml.listen(cloud._network.listen(cloud._network.router, GATEWAY, clearml.port))
    clearml.url = f"http://{GATEWAY}:{clearml.port}"
    resource = {"instance_type": "c6a.large", "ami_id": cloud.add_image("team").id_in("us-east-1")}
    exports = " ".join(f"{name}='{value}'" for name, value in AGENT_ENV.items())
    file = autoscaler_file(
        {"rented": [["a", 2]], "own": [["b", 2]]},
        {"a": resource, "b": resource},
        conf='agent.disable_agent_update_check = true\nagent.home = "$HOME"',
        script=f"echo 'agent.own = 7' >>~/clearml.conf; export WHO=$(id -un) {exports}",
        max_idle_time_min=0,
    )
    code = "import os; print('seen', os.environ['WHO'], open('/root/clearml.conf').read().split()[-6:])"
    tasks = [*clearml.enqueue("rented", code), *clearml.enqueue("own", code)]
    with (tmp_path / "log").open("w") as log:
        command, env = [sys.executable, "-c", SCRIPT, json.dumps(file)], home.environ(clearml.env)
        script = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=log, text=True)
    try:
        eventually(
            lambda: (
                (len(cloud.launched()) > 1 and not cloud.instances())
                or "ERROR" in (tmp_path / "log").read_text()
            ),
            lambda: (tmp_path / "log").read_text(),
            timeout_s=180,
        )
    finally:
        script.kill()
        clearml.close()

    ids, (job,) = [instance.id for instance in cloud.launched()], home.client.jobs()
    assert [task["status"] for task in tasks] == ["completed"] * 2, (tmp_path / "log").read_text()
    assert [task["last_worker"] for task in tasks] == [
        f"dynamic_worker:{name}:c6a.large:{each}" for name, each in zip("ab", ids, strict=True)
    ]
    assert sorted(script.communicate()[0].split()) == sorted(ids)
    for task in tasks:
        assert """seen root ['agent.home', '=', '"/root"', 'agent.own', '=', '7']""" in "".join(task["log"])
    assert clearml.workers == {}
    assert job.cost_usd > 0
    assert SECRET_KEY not in json.dumps([home.client.job(job.id).logs(), *map(cloud.console, ids)])
