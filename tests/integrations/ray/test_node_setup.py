"""What the provider adds to a cluster file, and what those steps do on a node."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import ray

from tests.docs.pages import ROOT
from tidemill.engines.ray_versions import REQUIREMENT, version_problem
from tidemill.integrations.ray import NodeProvider
from tidemill.integrations.ray.node import NodeError, health
from tidemill.model.errors import InputError

RUN = "python3 ~/.tidemill-ray-archive/tidemill.pyz"


@pytest.mark.parametrize(
    "command",
    [
        "ulimit -n 65536; A=1 @ray start --head",
        "conda activate x && @ray stop;@ray start",
        "@~/anaconda3/envs/x/bin/ray start",
        "@$HOME/env/bin/ray start",
        "uv run @ray start",
        "sudo -E bash -c '@ray start'",
        "pkill -f 'ray start'; echo now ray start; x-ray start; @ray start",
    ],
)
def test_ray_is_installed_where_a_command_starts_it(ray_up, example, command):
    example["worker_start_ray_commands"] = [command.replace("@", "")]
    assert ray_up()["worker_start_ray_commands"] == [command.replace("@", f"{RUN} worker ")]


def test_the_steps_suit_the_file(ray_up, example):
    example["head_start_ray_commands"] = ["bash start.sh"]
    example["available_node_types"]["worker"]["initialization_commands"] = ["own"]
    config = ray_up()
    assert config["head_start_ray_commands"] == [f"{RUN} head ray --version", "bash start.sh", f"{RUN} check"]
    assert config["available_node_types"]["worker"]["initialization_commands"] == [f"{RUN} prepare", "own"]

    example |= {"max_workers": 0, "docker": {"image": "rayproject/ray", "container_name": "ray"}}
    in_docker = ray_up()
    assert (in_docker["initialization_commands"], in_docker["head_start_ray_commands"][-1]) == (
        [],
        "bash start.sh",
    )
    images = [one["available_node_types"]["head"]["node_config"]["ImageId"] for one in (config, in_docker)]
    assert images[0] != images[1]


def test_the_head_gets_todays_code_although_ray_cached_the_config(ray_up):
    config = ray_up()
    archive = Path(config["file_mounts"]["~/.tidemill-ray-archive"], "tidemill.pyz")
    NodeProvider(config["provider"], "example")
    first = archive.read_bytes()
    archive.write_bytes(b"an older one")
    NodeProvider(config["provider"], "example")
    assert archive.read_bytes() == first
    assert f"main({ray.__version__!r}" in zipfile.ZipFile(archive).read("__main__.py").decode()
    # With no site-packages and no Ray, there is nothing to stop.
    stop = [sys.executable, "-IS", archive, "worker", "ray", "stop"]
    assert subprocess.run(stop, env=os.environ | {"PATH": "/nowhere"}).returncode == 0


@pytest.mark.parametrize(
    ("monitors", "cause"),
    [({}, r"(?s)is not running.*No module named 'x'"), ({1: "monitor.py"}, "--autoscaling-config")],
)
def test_a_head_with_no_autoscaler_says_so(monkeypatch, tmp_path, monitors, cause):
    (tmp_path / "monitor.err").write_text("ModuleNotFoundError: No module named 'x'")
    monkeypatch.setattr(health, "LOGS", tmp_path)
    monkeypatch.setattr(health, "_monitors", lambda: monitors)
    with pytest.raises(NodeError, match=cause):
        health.wait_for_autoscaler()


def test_the_head_reports_what_ec2_would_refuse(ray_cloud, ray_up, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(health, "report_file", lambda pid: tmp_path / "report")
    from tidemill.integrations.ray.node.provider import HeadProvider

    def report(**changes):
        config = ray_up()
        config["available_node_types"]["worker"]["node_config"].update(changes)
        settings = NodeProvider(config["provider"], "example").prepare_for_head_node(config)["provider"]
        HeadProvider(settings, "example").non_terminated_nodes({})
        return (tmp_path / "report").read_text()

    assert report() == health.HEALTHY
    assert "ami-0bad" in report(ImageId="ami-0bad")
    assert "Mistyped" in report(Mistyped=1)
    ray_cloud.fail("RunInstances", "UnauthorizedOperation")
    assert "iam:PassRole" in report()
    ray_cloud.sell_out()
    assert (report(), ray_cloud.launched()) == (health.HEALTHY, [])


def test_an_unknown_ray_launches_no_head_and_still_ends_one(ray_cloud, ray_up, monkeypatch):
    assert f'"{REQUIREMENT}"' in (ROOT / "pyproject.toml").read_text()
    assert [bool(version_problem(v)) for v in ("2.9.3", "2.52.0", "2.61.9", "2.62.0rc1")] == [1, 0, 0, 1]
    config = ray_up()
    provider, head = NodeProvider(config["provider"], "example"), config["available_node_types"]["head"]
    (node,) = provider.create_node(head["node_config"], {"ray-node-type": "head"}, 1)
    monkeypatch.setattr(ray, "__version__", "3.0.0.dev0")
    with pytest.raises(InputError, match=r"works with Ray 2\.52 to 2\.61, and this is Ray 3\.0"):
        provider.create_node(head["node_config"], {"ray-node-type": "head"}, 1)
    NodeProvider(ray_up()["provider"], "example").terminate_node(node)
    assert [instance.state for instance in ray_cloud.launched()] == ["stopped"]
