import os
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from tidemill.cli import tidemill
from tidemill.config.home import Home
from tidemill.config.loader import parse_config, register_pool
from tidemill.inputs.scalars import typed
from tidemill.inputs.yaml_text import parse_yaml
from tidemill.integrations.importers.clearml_file import read_clearml_file
from tidemill.integrations.importers.secrets import Secrets
from tidemill.integrations.importers.writing import dump_yaml
from tidemill.model.resources import GIB
from tidemill.providers.ec2.settings import Credentials, Disk

RAY = """\
cluster_name: lab
max_workers: 6
idle_timeout_minutes: 2.5
provider:
  type: aws
  region: eu-west-2
  availability_zone: eu-west-2a, eu-west-2b
  cache_stopped_nodes: False
  use_internal_ips: True
  aws_credentials: {aws_access_key_id: hunter2id, aws_secret_access_key: hunter2key}
auth: {ssh_user: ec2-user, ssh_private_key: ~/.ssh/lab.pem}
head_node_type: head
available_node_types:
  head:
    node_config: {InstanceType: m6a.large, ImageId: DEFAULT, SubnetId: <fill in>}
  gpu workers:
    min_workers: 1
    resources: {special: 1}
    node_config:
      InstanceType: g5.xlarge
      ImageId: ami-0abc
      SubnetIds: [subnet-1, subnet-2]
      IamInstanceProfile: {Name: worker}
      InstanceMarketOptions: {MarketType: spot, SpotOptions: {MaxPrice: 0.50}}
      Placement: {GroupName: close, Tenancy: dedicated}
      CpuOptions: {ThreadsPerCore: 1}
      UserData: "#!/bin/sh\\nexport DB_PASSWORD=hunter2"
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, Iops: 4000}}
        - {DeviceName: /dev/sdf, Ebs: {VolumeSize: 10}}
      TagSpecifications:
        - {ResourceType: instance, Tags: [{Key: v, Value: '1.10'}, {Key: api_token, Value: hunter2}]}
setup_commands:  # was hunter2
  - pip install torch
  - pip install git+https://me:hunter2@example.com/x.git
"""
LEGACY_RAY = """\
cluster_name: old
min_workers: 1
max_workers: 4
initial_workers: 2
provider: {type: aws, availability_zone: us-west-2a, region: us-west-2}
head_node: {InstanceType: m5.large}
worker_nodes: {InstanceType: c5.large, InstanceMarketOptions: {MarketType: spot}}
"""
BARE_RAY = "cluster_name: bare\nprovider: {type: aws, region: us-west-2}\n"
CLEARML = """\
hyper_params:
  cloud_credentials_key: hunter2id
  cloud_credentials_secret: hunter2key
  cloud_credentials_region: ''
  git_user: me
  git_pass: 007hunter2
  iam_name: agents
  max_idle_time_min: 0.5
  mystery: 1
configurations:
  extra_trains_conf: 'sdk.aws.s3.secret: "hunter2"'
  extra_vm_bash_script: |
    apt-get install -y htop
    ./enrol hunter2
  queues:
    gpu: [[big gpu, 2], [small, 1]]
  resource_configurations:
    big gpu:
      instance_type: g5.12xlarge
      ami_id: ami-0abc
      is_spot: true
      availability_zone: us-east-2b
      security_group_ids: sg-1, sg-2
      ebs_device_name: /dev/sda1
      tags: team=vision, note=007hunter2
      extra_configurations: '{"Placement": {"GroupName": "close"}, "MinCount": 2}'
    small: {instance_type: c6a.large, availability_zone: us-east-2a, key_name: '', cpu_only: true}
"""


@pytest.fixture
def run(tmp_path):
    def run(text, *arguments, encoding="utf-8", exit_code=0):
        (tmp_path / "file.yaml").write_text(text, encoding)
        result = CliRunner().invoke(tidemill, ["import", *arguments, str(tmp_path / "file.yaml")])
        assert result.exit_code == exit_code, result.output
        assert "hunter2" not in result.stdout + result.stderr
        return result

    return run


def test_ray_node_types_become_pools(run):
    result = run(RAY, "ray")
    config = parse_config(result.stdout)
    workers, head = config.pools["gpu-workers"], config.pools["head"]
    assert config.queues == {"default": ("gpu-workers", "head")}
    assert (head.image, head.subnets, head.min_nodes, head.max_nodes) == (None, (), 0, 1)
    expected = {
        "region": "eu-west-2",
        "zones": ("eu-west-2a", "eu-west-2b"),
        "public_ip": False,
        "ssh_user": "ec2-user",
        "idle_timeout_s": 150,
        "keep_stopped_s": 0,
        "min_nodes": 1,
        "max_nodes": 6,
        "instance_types": ("g5.xlarge",),
        "subnets": ("subnet-1", "subnet-2"),
        "iam_profile": "worker",
        "market": "spot",
        "max_price": 0.5,
        "placement_group": "close",
        "disk": Disk(300 * GIB, iops=4000),
        "tags": {"v": "1.10"},
        "setup": "pip install torch\n",
        "launch_overrides": {
            "Placement": {"Tenancy": "dedicated"},
            "CpuOptions": {"ThreadsPerCore": 1},
            "BlockDeviceMappings": [{"DeviceName": "/dev/sdf", "Ebs": {"VolumeSize": 10}}],
        },
    }
    assert {key: getattr(workers, key) for key in expected} == expected
    for place in ("aws_credentials", "ssh_private_key", "workers.resources", "UserData", "setup_commands[1]"):
        assert f"{place}: not mapped" in result.stderr
    assert "head (subnets): not mapped" in result.stderr
    assert run(RAY.replace("\n", "\r\n"), "ray", encoding="utf-16").stdout == result.stdout


def test_rays_older_form_and_its_defaults(run):
    result = run(LEGACY_RAY, "ray")
    workers = parse_config(result.stdout).pools["ray.worker.default"]
    assert (workers.instance_types, workers.market, workers.min_nodes, workers.max_nodes) == (
        ("c5.large",),
        "spot",
        1,
        4,
    )
    assert "initial_workers: not mapped" in result.stderr
    assert parse_config(run(BARE_RAY, "ray").stdout).pools["ray.worker.default"].max_nodes == 2


def assert_ray_takes(text):
    util = pytest.importorskip("ray.autoscaler._private.util")
    cluster = util.prepare_config(yaml.safe_load(text))
    util.validate_config(cluster)
    assert cluster["provider"]["type"] == "external"
    assert cluster["provider"]["module"] == "tidemill.integrations.ray.NodeProvider"
    assert "--head" in " ".join(cluster["head_start_ray_commands"])
    return cluster


@pytest.mark.parametrize("text", [RAY, LEGACY_RAY, BARE_RAY], ids=["current", "legacy", "bare"])
def test_ray_accepts_the_switched_file(run, text):
    cluster = assert_ray_takes(run(text, "ray", "--provider-yaml").stdout)
    assert cluster["cluster_name"] == yaml.safe_load(text)["cluster_name"]


def test_the_switched_file_changes_only_the_provider_and_secrets(run):
    before, result = yaml.safe_load(RAY), run(RAY, "ray", "--provider-yaml")
    after = yaml.safe_load(result.stdout)
    assert after["setup_commands"] == [
        "pip install torch",
        "pip install git+https://REDACTED@example.com/x.git",
    ]
    assert "setup_commands[1]: what looks like a secret" in result.stderr
    for cluster in (before, after):
        node_config = cluster["available_node_types"]["gpu workers"]["node_config"]
        del node_config["UserData"], node_config["TagSpecifications"][0]["Tags"][1]
    assert after["available_node_types"]["gpu workers"] == before["available_node_types"]["gpu workers"]
    assert (after["auth"], after["provider"]["cache_stopped_nodes"]) == (before["auth"], False)


def test_clearml_resources_become_pools(run):
    result = run(CLEARML, "clearml")
    config = parse_config(result.stdout)
    pool = config.pools["big-gpu"]
    assert config.queues["gpu"] == ("big-gpu", "small")
    assert (pool.region, pool.zones, pool.market, pool.max_nodes) == ("us-east-2", ("us-east-2b",), "spot", 2)
    assert (pool.security_groups, pool.placement_group, pool.iam_profile) == (
        ("sg-1", "sg-2"),
        "close",
        "agents",
    )
    assert (pool.disk, pool.tags, pool.idle_timeout_s) == (Disk(80 * GIB), {"team": "vision"}, 30)
    for place in ("mystery", "git_pass", "extra_trains_conf", "extra_vm_bash_script", "MinCount", "cpu_only"):
        assert f"{place}: not mapped" in result.stderr
    harmless = parse_config(run(CLEARML.replace("./enrol hunter2", "pip install x"), "clearml").stdout)
    assert harmless.pools["small"].user_data == "#!/bin/bash\napt-get install -y htop\npip install x\n"


def test_a_clearml_resource_can_be_registered_with_its_keys(tmp_path):
    (tmp_path / "file.yaml").write_text(CLEARML)
    file = read_clearml_file(tmp_path / "file.yaml")
    assert file.queues == {"gpu": (("big gpu", 2), ("small", 1))}
    assert (file.git_pass, file.workers_prefix, file.max_spin_up_s) == ("007hunter2", "dynamic_worker", 1800)
    assert file.extra_conf.startswith("sdk.aws")
    assert "hunter2" not in repr(file)
    pool = register_pool(Home(tmp_path / "home"), "small", file.pool_settings("small"), trusted=True)
    assert pool.credentials == Credentials("hunter2id", "hunter2key")
    (tmp_path / "file.yaml").write_text(CLEARML.replace("mystery: 1", "use_credentials_chain: true"))
    assert "credentials" not in read_clearml_file(tmp_path / "file.yaml").pool_settings("small")


@pytest.mark.parametrize(
    ("tool", "text", "cause"),
    [
        ("ray", CLEARML, "no 'provider' section"),
        ("clearml", RAY, "no 'configurations' section"),
        ("ray", "", "no 'provider' section"),
        ("ray", RAY.replace("type: aws", "type: gcp"), "line 5: provider.type: Tidemill rents from AWS only"),
        ("ray", RAY.replace("head_node_type: head", "head_node_type: x"), "no node type 'x'"),
        ("ray", RAY.replace("{Name: worker}", "worker"), "line 23: "),
        ("clearml", CLEARML.replace("[small, 1]", "[smal, 1]"), "Did you mean 'small'"),
        ("clearml", CLEARML.replace("[small, 1]", "[small, -1]"), "line 16: "),
    ],
    ids=range(8),
)
def test_a_wrong_file_exits_2_with_the_cause(run, tool, text, cause):
    result = run(text, tool, exit_code=2)
    assert cause in result.stderr
    assert not result.stdout


@pytest.mark.parametrize(
    "script",
    [
        "export HF_TOKEN=hunter2",
        'export WANDB_API_KEY="my hunter2"',
        "aws configure set aws_secret_access_key hunter2",
        "wandb login hunter2",
        "docker login -u me -p hunter2 example.com",
        "echo hunter2 | docker login --password-stdin",
        "echo 'machine example.com login me password hunter2' > ~/.netrc",
        "ray start --head --redis-password=hunter2",
        "ray start --redis-password 'hunter2'",
        "curl -H 'Authorization: Bearer hunter2' example.com",
        "curl -u me:hunter2 example.com",
        "git clone https://hunter2@example.com/x.git",
        "mysql -phunter2",
        'credentials {"secret_key":"hunter2"}',
        "cat > id <<E\n-----BEGIN RSA PRIVATE KEY-----\nhunter2\n-----END RSA PRIVATE KEY-----\nE",
        "git clone https://me:hunter2@example.com/x.git && git checkout main",
        "export AWS_ACCESS_KEY_ID=hunter2",
        "export TOKEN_FILE=/run/x DB_PASSWORD=hunter2",
        "export AWS_SECRET_ACCESS_KEY=/jalrXUtnFEMI/hunter2/bPxRfiCYEXAMPLEKEY",
        "tailscale up --authkey=hunter2",
        "tool --key hunter2",
        "export DBPASS=hunter2",
        "export DB_PASSWORD='$hunter2'",
        "export DB_PASSWORD=-hunter2",
        "export TOKEN=${TOKEN:-hunter2}",
        "git clone https://me:p@ss/hunter2@example.com/x.git",
        "wandb login --host=https://example.com hunter2",
        "echo hunter2 | sudo -S true",
        "redis-cli -h cache -a hunter2 ping",
        "poetry config http-basic.private me hunter2",
        "echo 'db:5432:app:me:hunter2' > ~/.pgpass",
        "curl -H 'PRIVATE-TOKEN:hunter2' example.com",
        "curl https://discord.com/api/webhooks/1/hunter2",
        "mc alias set store https://example.com me hunter2",
        "unzip -P hunter2 data.zip",
        "openssl enc -d -pass pass:hunter2",
        "python -c \"import os; os.environ['API_KEY'] = 'hunter2'\"",
        "git config --global github.token hunter2",
        "echo 'password hunter2' >> ~/.netrc",
        "huggingface-cli login --token hunter2",
        "touch wJalrXUtnFEMI/K7hunter2MdEnG/bPxRfiCy9aB",
    ],
)
def test_secrets_in_scripts_are_found(script):
    assert "hunter2" not in Secrets({}).redact(script)


def test_written_yaml_reads_back_the_same_in_both_dialects():
    words = [
        "no",
        "On",
        "1.10",
        "007",
        "12:30",
        "2024-01-02",
        "1d",
        "",
        "~",
        "a: b",
        " x\ny",
        "x \ny\n\n",
        "*",
        "é\t",
    ]
    data = {"words": words, "on": [1, True, None, {}, []], "flow": ["a,b", "c:d", "no"]}
    assert yaml.safe_load(dump_yaml(data)) == data == typed(parse_yaml(dump_yaml(data), "f").data)


def test_published_files(run):
    paths = sorted(Path(os.environ.get("TIDEMILL_TEST_DATA", "absent"), "configs").glob("*.yaml"))
    if not paths:
        pytest.skip("needs TIDEMILL_TEST_DATA")
    for path in paths:
        tool, text = path.name.partition("-")[0], path.read_text()
        assert all(pool.instance_types for pool in parse_config(run(text, tool).stdout).pools.values())
        if tool == "ray":
            switched = run(text, "ray", "--provider-yaml").stdout
            assert "REDACTED" not in switched
            assert_ray_takes(switched)
