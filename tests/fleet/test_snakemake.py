"""The example workflow, on the booted plain image, which has no Snakemake."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.installed_wheels import installed_wheels
from tests.support.projects import use_index
from tidemill.client.environments.uv_program import run_uv

EXAMPLE = Path(__file__).parents[2] / "examples/snakemake"
# Tidemill and what it needs come from the tests' environment, as the nodes do without them.
LAUNCHER = "import site, sys; site.addsitedir(sys.argv.pop(1)); from snakemake.cli import main; main()"


@pytest.mark.timeout(600)
def test_a_workflow_runs_with_no_shared_disk_and_no_bucket(booting_cloud, rent, tmp_path, monkeypatch):
    snakemake = pytest.importorskip("snakemake")
    cloud, home = booting_cloud, rent(booting_cloud, max_nodes=1, idle_timeout="10m")
    cloud.packages.add(*installed_wheels("snakemake"))
    use_index(cloud.packages.index_url, tmp_path, monkeypatch)
    run_uv(["venv", "--python", sys.executable, "own"], tmp_path)
    run_uv(["pip", "install", "--python", "own", "snakemake"], tmp_path)
    shutil.copytree(EXAMPLE, home.work, dirs_exist_ok=True)
    home.cli("status")

    packages = os.path.dirname(snakemake.__path__[0])
    command = [tmp_path / "own/bin/python", "-c", LAUNCHER, packages, "--executor", "tidemill", "--jobs", "4"]
    # Each job starts Snakemake, which takes seconds, so the two counts are one.
    command += ["--scheduler=greedy", "--groups", "count=both", "--group-components", "both=2"]
    done = subprocess.run(command, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert (home.work / "commonest.txt").read_text() == "the 6\ntide 3\n"
    assert (len(home.client.jobs()), len(cloud.launched())) == (2, 1)
    home.client.down()
    assert cloud.leftovers() == []
