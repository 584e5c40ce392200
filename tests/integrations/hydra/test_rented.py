"""A multirun on a machine that boots, which has neither Tidemill nor any folder of the submitter's."""

import subprocess
import sys

import pytest

from tests.fleet.conftest import POOL
from tests.fleet.helpers import assert_all_returned
from tests.support.installed_wheels import installed_wheels
from tests.support.projects import use_index
from tidemill.client.environments.uv_program import run_uv

SITE = """
import site, sys
site.addsitedir(sys.argv.pop(1))  # Tidemill and what it needs, which the node does without
"""
APP = """
from pathlib import Path
import hydra
from hydra.utils import to_absolute_path

@hydra.main(version_base="1.3", config_path=None)
def main(cfg):
    beside = Path(__file__).with_name("data.txt").read_text()
    Path("seen").write_text(f"{Path(to_absolute_path('data.txt')).read_text()} {beside} {Path.home()}")
    print("the value is", cfg[cfg.key])

main()
"""


@pytest.mark.timeout(600)
def test_folders_and_errors_come_back_from_a_rented_machine(booting_cloud, home, tmp_path, monkeypatch):
    hydra, cloud = pytest.importorskip("hydra"), booting_cloud
    cloud.sell_only("c6a.large")
    home.configure({"pools": {"aws": POOL | {"environment": "auto", "instance_types": ["c6a.large"]}}})
    cloud.packages.add(*installed_wheels("hydra-core"))
    use_index(cloud.packages.index_url, tmp_path, monkeypatch)
    run_uv(["venv", "--python", sys.executable, "own"], tmp_path)
    run_uv(["pip", "install", "--python", "own", "hydra-core"], tmp_path)
    home.write("app.py", SITE + APP)
    home.write("data.txt", "data")
    home.cli("status")

    command = [tmp_path / "own/bin/python", "app.py", hydra.__path__[0] + "/..", "--multirun"]
    command += ["hydra/launcher=tidemill", "hydra.job.chdir=true", f"hydra.sweep.dir={tmp_path}/out"]
    command += ["+key=sent,unsent", "+sent=${oc.env:SENT}", "+unsent=${oc.env:UNSENT,0}"]
    command += ["hydra.launcher.secret=[SENT]"]
    env = home.environ({"SENT": "5", "UNSENT": "6"})
    done = subprocess.run(command, cwd=home.work, env=env, capture_output=True, text=True)

    assert done.returncode == 1 and "the value is 5" in done.stdout, done.stdout + done.stderr
    assert "Add hydra.launcher.secret=[UNSENT]" in done.stderr
    for number in "01":
        assert (tmp_path / "out" / number / "seen").read_text() == "data data /home/ubuntu"
    assert len(cloud.launched()) == 1
    assert_all_returned(home, cloud)
