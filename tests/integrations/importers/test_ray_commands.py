"""What becomes of a Ray cluster file's commands and keys."""

import json
import subprocess

import pytest
import yaml

from tidemill.agent.attempts.setups import script_command
from tidemill.config.loader import parse_config
from tidemill.integrations.importers.ray_config import import_ray
from tidemill.integrations.importers.ray_provider import switch_provider
from tidemill.model.errors import InputError

COMMIT = "3f786850e387550fdab836ed7e6dc881de23001b"
HARMLESS = [
    "sudo add-apt-repository -y ppa:deadsnakes/ppa",
    "python3 -m venv /opt/env",
    "sudo DEBIAN_FRONTEND=noninteractive apt-get install -y nfs-common 2>&1 || true",
    "git clone git@example.com:lab/DistributedTraining.git && cd DistributedTraining && pip install -e .",
    "git clone https://maria@example.com/lab/auth-service.git",
    "git clone https://oauth2:${TOKEN}@example.com/lab/x.git",
    f"git -C x reset -q {COMMIT}",
    f"export RAY_COMMIT={COMMIT}",
    f"pip install git+https://example.com/x.git@{COMMIT}",
    f"echo '{COMMIT}  x.tar' | sha1sum -c",
    f"sudo apt-key adv --keyserver keys.example.com --recv-keys {COMMIT.upper()}",
    "curl -fsSL https://example.com/key.gpg | sudo gpg --dearmor -o /usr/share/keyrings/x-keyring.gpg",
    "echo 'deb [signed-by=/etc/apt/keyrings/x.gpg] https://example.com stable main' | sudo tee x.list",
    "echo 'ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIOMqqnkVzrm0SdG6UOoqKLsabgH5C9okWi0dh2l9GKJl me' >> keys",
    "wget https://example.com/Miniforge3-Linux-x86_64.sh && bash Miniforge3-Linux-x86_64.sh -b",
    "python3.11 -m pip install 'ray[default]==2.9.0' tokenizers secretstorage keyring==24.0 google-auth==2.1",
    "aws ecr get-login-password --region us-east-1 | docker login --username AWS --password-stdin host",
    "export HF_TOKEN=$(aws secretsmanager get-secret-value --secret-id prod/hf --output text)",
    "aws s3api get-object --bucket data --key sets/train.tar train.tar",
    "export TOKENIZERS_PARALLELISM=false RAY_AUTH_MODE=token GOOGLE_APPLICATION_CREDENTIALS=/etc/key.json",
    "git config --global credential.helper=store",
    "ssh -o StrictHostKeyChecking=no -o PasswordAuthentication=no host true",
    "python prepare.py --max-tokens 4096 --api-key-file key.txt",
    "aws s3 cp s3://models/ResNet50V2_ImageNet1kV2_bs256.pt .",
    "wandb login $WANDB_API_KEY",
    "echo 'no password is needed here'",
    "ray start --address=$RAY_HEAD_IP:6379 --redis-password='5241590000000000'",
    "cat > x.conf <<E\nthreads: 4\nE",
    "./install.sh --prefix /opt/tool",
    "aws s3api get-object --bucket data --key model.pt model.pt",
    "aws ec2 create-tags --resources $ID --tags Key=Name,Value=ray",
    "curl -X PUT -H 'X-aws-ec2-metadata-token-ttl-seconds: 21600' $ENDPOINT",
    "conda install -y tiktoken=0.5.1 google-auth=2.23",
    "echo 'ubuntu ALL=(ALL) NOPASSWD: ALL' | sudo tee /etc/sudoers.d/ubuntu",
    "python prepare.py --pad-token eos --sort-key length --tokens-per-sample 512",
    "bash --login -c 'mkdir -p data'",
    "python -c \"import os, wandb; wandb.login(key=os.environ['WANDB_KEY'])\"",
    "echo 'export TOKEN=$token' >> ~/.bashrc; tool --token '$TOKEN' --password ${PASSWORD:-}",
    f"mlflow artifacts download --run-id {COMMIT[:32]}",
    "pip install git+https://example.com:8443/x.git@v1.x git+ssh://git@example.com:lab/x.git@release.x",
]


@pytest.fixture
def cluster_file(tmp_path):
    def write(provider=(), node_type=(), **keys):
        types = {
            "head": {"node_config": {"InstanceType": "m6a.large"}},
            "worker": {"node_config": {"InstanceType": "c6a.large"}, **dict(node_type)},
        }
        cluster = {"provider": {"type": "aws", "region": "us-east-1", **dict(provider)}, **keys}
        path = tmp_path / "cluster.yaml"
        path.write_text(json.dumps(cluster | {"head_node_type": "head", "available_node_types": types}))
        return path

    return write


@pytest.mark.parametrize("command", HARMLESS)
def test_a_command_with_no_secret_is_kept(cluster_file, command):
    path = cluster_file(setup_commands=[command])
    imported, switched = import_ray(path), switch_provider(path)
    assert command in parse_config(imported.text).pools["worker"].setup
    assert yaml.safe_load(switched.text)["setup_commands"] == [command]
    assert not [note for note in (*imported.notes, *switched.notes) if "secret" in note]


def test_a_secret_is_named_with_its_cure_wherever_it_recurs(cluster_file):
    commands = ["export HF_TOKEN=hunter2", "pip install torch", "./enrol hunter2"]
    path = cluster_file(
        setup_commands=commands, head_start_ray_commands=["ray start --redis-password=pass4711"]
    )
    for imported, cure in ((import_ray(path), "--secret"), (switch_provider(path), "file_mounts")):
        assert "pip install torch" in imported.text
        assert "hunter2" not in repr(imported) and "pass4711" not in repr(imported)
        named = [note.partition(":")[0] for note in imported.notes if cure in note and "secret" in note]
        assert named == ["setup_commands[0]", "setup_commands[2]", "head_start_ray_commands[0]"]


def test_each_command_has_a_shell_of_its_own_as_under_ray(cluster_file, tmp_path):
    commands = [
        "mkdir a && cd a && export A=1",
        "false; echo $A-$(basename $PWD) >seen # a comment",
        "exit 0",
        "echo 'export B=2' >> ~/.bash_profile",
        "echo $B >>seen",
        "false && true",
        "echo too far >>seen",
    ]
    for count in (7, 3):
        listed = commands if count == 7 else [*commands[:count], *commands[5:]]
        (folder := tmp_path / str(count)).mkdir()
        setup = parse_config(import_ray(cluster_file(setup_commands=listed)).text).pools["worker"].setup
        settings = {"env": {"HOME": str(folder), "PATH": "/usr/bin:/bin"}, "start_new_session": True}
        assert (
            subprocess.run(script_command(setup), cwd=folder, capture_output=True, **settings).returncode == 1
        )
        assert (folder / "seen").read_text() == ("-7\n2\n" if count == 7 else "-3\n")


def test_commands_that_no_pool_runs_stay_as_comments(cluster_file):
    path = cluster_file(
        docker={"image": "rayproject/ray", "container_name": "ray"},
        setup_commands=["pip install one\npip install two"],
        worker_setup_commands=["pip install three"],
        node_type={"worker_setup_commands": ["pip install four"]},
        head_start_ray_commands=["sudo mount -o remount,size=8G /dev/shm"],
    )
    text = import_ray(path).text
    assert [pool.setup for pool in parse_config(text).pools.values()] == [None, None]
    for command in (
        "pip install one",
        "pip install two",
        "pip install three",
        "pip install four",
        "sudo mount",
    ):
        assert f"#   {command}" in text
    turned_off = cluster_file(docker={"image": "", "container_name": ""}, setup_commands=["pip install one"])
    assert parse_config(import_ray(turned_off).text).pools["head"].setup == "pip install one\n"


def test_every_key_that_is_not_carried_over_is_named_with_what_to_do(cluster_file):
    provider = {"key_pair": {"key_name": "a"}, "cloudwatch": {"agent": {"config": "a"}}, "regoin": "x"}
    node_type = {"labels": {"a": "b"}, "priority": 1, "resources": {"a": 1}}
    keys = {"auth": {"ssh_proxy_command": "nc %h %p"}, "setup_commands": ["conda create -n a"]}
    path = cluster_file(provider, node_type, **keys)
    notes = import_ray(path).notes
    for key in (*provider, *node_type, "ssh_proxy_command"):
        assert any(f".{key}: not mapped; " in note for note in notes), key
    switched = "\n".join(switch_provider(path).notes)
    assert "Did you mean 'region'" in switched and "provider.cloudwatch: it has no effect" in switched
    assert "use conda" in switched and "use conda" in "".join(notes)
    bringing = cluster_file(setup_commands=["bash Miniconda3-latest-Linux-x86_64.sh -b", "conda create -n a"])
    assert switch_provider(bringing).notes == ()


def test_quoted_numbers_become_the_numbers_that_ray_demands(cluster_file):
    path = cluster_file(node_type={"min_workers": "1"}, max_workers="8", idle_timeout_minutes="0.5")
    switched = yaml.safe_load(switch_provider(path).text)
    assert (switched["max_workers"], switched["idle_timeout_minutes"]) == (8, 0.5)
    assert switched["available_node_types"]["worker"]["min_workers"] == 1
    with pytest.raises(InputError, match="max_workers"):
        switch_provider(cluster_file(max_workers="many"))


def test_the_providers_own_keys_become_a_pools(cluster_file):
    node_config = {"InstanceType": "c6a.large", "InstanceMarketOptions": {"MarketType": "spot"}}
    node_config |= {"FallbackInstanceTypes": ["c6i.large"], "FallbackToOnDemand": True}
    path = cluster_file(
        {"ssh_cidrs": ["10.0.0.0/8"], "keep_stopped_minutes": 5}, {"node_config": node_config}
    )
    pool = parse_config(import_ray(path).text).pools["worker"]
    assert (pool.instance_types, pool.market) == (("c6a.large", "c6i.large"), "spot-first")
    assert (pool.ssh_cidrs, pool.keep_stopped_s, pool.launch_overrides) == (("10.0.0.0/8",), 300, {})
