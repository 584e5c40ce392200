"""Environments on the booted plain image, which has no pip, no venv module and no way to the internet."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from tests.docs.pages import ROOT
from tests.fleet.helpers import ended, wait_for
from tests.support import require
from tests.support.package_index import make_wheel
from tests.support.projects import build_tools, pyproject, use_index
from tests.testcloud.machines.network import GATEWAY

TORCH_WHEELS = os.environ.get("TIDEMILL_TEST_TORCH")
BUILD_TIMEOUT_S = 400
# An edit to the package: it says so, and the first attempt stalls after a few epochs.
EDIT = """
import os, time
print("edited")
_make = make_spirals

def make_spirals(count, seed, device):
    if seed == 4 and os.environ.get("STALL") == os.environ["TIDEMILL_ATTEMPT"]:
        time.sleep(600)
    return _make(count, seed, device)
"""


@pytest.fixture
def served(booting_cloud, tmp_path, monkeypatch):
    build_tools(tmp_path)
    booting_cloud.packages.add(tmp_path)
    use_index(booting_cloud.packages.index_url, tmp_path, monkeypatch)
    return booting_cloud


@pytest.mark.timeout(900)
def test_the_pytorch_example_runs_follows_an_edit_and_resumes(served, home):
    require(TORCH_WHEELS, "TIDEMILL_TEST_TORCH must name a folder with the wheels of a CPU build of PyTorch")
    cloud = served
    cloud.packages.add(Path(TORCH_WHEELS))
    cloud.sell_only("m6a.large", "g5.xlarge")
    shutil.copytree(ROOT / "examples/pytorch", home.work, dirs_exist_ok=True)
    home.cli("init", "ec2", "--region", "us-east-1")
    config = home.path / "config.yaml"
    home.configure(config.read_text().replace("market: on-demand", "market: spot"))
    # Threads that spin while they wait would burn the cores that other tests share.
    job_words = ["--memory", "4GiB", "--env", "OMP_WAIT_POLICY=passive", "--", "python", "train.py"]

    first = home.cli("run", *job_words, timeout_s=BUILD_TIMEOUT_S)
    assert "environment: pyproject.toml, with Python 3.11" in first.stderr
    assert "Downloading torch" in first.stderr
    assert json.loads((home.work / "metrics.json").read_text())["accuracy"] > 0.95
    assert (home.work / "checkpoints/last.pt").exists()

    shutil.rmtree(home.work / "checkpoints")
    with (home.work / "src/spirals/data.py").open("a") as file:
        file.write(EDIT)
    cloud.packages.requests.clear()
    job = home.client.job(home.submit("--env", "STALL=1", *job_words))
    wait_for(home, lambda: "epoch 3:" in job.logs(), "the edited job's third epoch")
    assert job.logs("stdout").startswith("edited\nepoch 1:")
    assert (cloud.packages.requests, job.logs("stderr")) == ([], "")

    (instance,) = cloud.launched()
    cloud.reclaim(instance.id, notice_s=120)
    job.wait(BUILD_TIMEOUT_S)
    assert [attempt.outcome for attempt in ended(home, job).history] == ["interrupted", "exited"]
    assert job.logs("stdout").startswith("edited\nresuming after epoch 3\nepoch 4:")
    assert job.logs("stdout").endswith(first.stdout[first.stdout.index("epoch 4:") :])


def test_a_gang_gets_private_and_local_packages_and_a_refusal_rents_nothing(served, rent, tmp_path):
    cloud = served
    cloud.packages.add(make_wheel(tmp_path / "private", "private"))
    cloud.packages.credentials = ("me", "word-4711")
    url = cloud.packages.index_url.replace("//", "//me:word-4711@")
    home = rent(cloud, environment="auto", idle_timeout="10m")
    home.env |= {"UV_DEFAULT_INDEX": None, "PIP_INDEX_URL": url, "PIP_FIND_LINKS": tmp_path / "links"}
    make_wheel(tmp_path / "links", "mine", "3.0")
    home.write("src/model/__init__.py", "import mine, private; print(mine.__version__)")

    home.write("pyproject.toml", pyproject("private>1"))
    refused = home.cli("run", "--", "python", "-c", "import model", code=2)
    assert "private" in refused.stderr and "4711" not in refused.stderr
    assert cloud.launched() == []

    home.write("pyproject.toml", pyproject("private", "mine", backend="setuptools"))
    done = home.cli(
        "run", "--nodes", 2, "--", "env | grep -c 4711; uv run python -c 'import model'", timeout_s=200
    )
    assert sorted(re.findall(r"(?m)[\d.]+$", done.stdout)) == ["0", "0", "3.0", "3.0"]
    for instance in cloud.launched():
        assert cloud.run(instance.id, "grep -rl word-4711 /var/lib/tidemill /home /tmp || true") == ""

    home.write(".python-version", "3.12")
    lacking = home.cli("run", "--", "python", "-c", "import model", code=None)
    assert lacking.returncode and "this node has no Python 3.12" in lacking.stderr


def test_in_a_container_every_job_has_what_pip_or_uv_installed(served, rent, tmp_path):
    cloud = served
    cloud.packages.add(make_wheel(tmp_path / "more", "greeting", "2.0"))
    home = rent(cloud, environment="auto", idle_timeout="10m", instance_types=["g5.xlarge"])
    home.write("requirements.txt", "greeting")
    image = "--gpus", 1, "--image", cloud.registry.python
    show = "--", "python", "-c", "import greeting; print(greeting.__version__)"
    setup = "--setup", f"pip install -i {cloud.packages.index_url} --trusted-host {GATEWAY} greeting"

    runs = [home.cli("run", *image, *setup, *show, timeout_s=200) for _ in range(2)]
    assert [(done.stdout, "Successfully installed" in done.stderr) for done in runs] == [
        ("2.0\n", True),
        ("2.0\n", False),
    ]
    assert "environment:" not in runs[0].stderr
    assert home.cli("run", *image, "--environment", "auto", *show).stdout == "2.0\n"
