"""The worker's own deadlines, and its start-up script."""

import json
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tidemill.integrations.clearml import worker
from tidemill.integrations.clearml.worker.__main__ import MAX_OUTAGE_S, overdue
from tidemill.integrations.clearml.worker.agent_versions import REQUIREMENT, is_supported

NODE_PYTHON = os.environ.get("TIDEMILL_TEST_PYTHON39") or sys.executable
# A Python that has no agent until its pip has been asked for one, and that notes its calls.
FAKE_PYTHON = """#!/bin/sh
echo "$1 $2 $3 $4 $5" | head -n 1 >>"$CALLS"
case "$1 $2" in
"-m venv") mkdir -p "$3/bin" && cp "$0" "$3/bin/python" ;;
"-m pip") [ -z "$PIP_FAILS" ] && touch "$0.has-agent" ;;
*agent_versions.py*) [ -e "$0.has-agent" ] ;;
esac
"""


@pytest.mark.parametrize(
    ("state", "unchanged_s", "is_overdue"),
    [
        ("", 599, False),
        ("", 601, True),
        (worker.FREE, MAX_OUTAGE_S - 1, False),
        (worker.FREE, MAX_OUTAGE_S + 1, True),
        (worker.BUSY, 1e9, False),
        (worker.LEAVING, 60, True),
    ],
)
def test_only_a_task_keeps_a_worker_without_end(state, unchanged_s, is_overdue):
    assert bool(overdue(state, unchanged_s, max_spin_up_s=600, max_idle_s=60)) == is_overdue


@pytest.fixture
def run_worker(tmp_path):
    """Runs the job's command with a Python that is not real, so no agent ever starts."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python3").write_text(FAKE_PYTHON)
    (tmp_path / "bin/python3").chmod(0o755)
    shutil.copytree(Path(worker.__file__).parent, tmp_path / "clearml_worker")

    def run(max_spin_up_s=60, **env):
        env |= dict.fromkeys(("HOME", "TMPDIR", "TIDEMILL_SCRATCH"), str(tmp_path))
        env |= {"PATH": f"{tmp_path}/bin:/usr/bin:/bin", "CALLS": f"{tmp_path}/calls"}
        env |= {"TIDEMILL_JOB_ID": "1", "TIDEMILL_INSTANCE_ID": "i", "PYTHONPATH": os.environ["PYTHONPATH"]}
        options = ["--local", "--queue=q", "--id-prefix=p", "--max-idle=1", f"--max-spin-up={max_spin_up_s}"]
        command = [NODE_PYTHON, "-B", "-m", "clearml_worker", *options]
        result = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=60)
        assert result.returncode == 1
        return result.stdout + result.stderr, (tmp_path / "calls").read_text()

    return run


def test_the_agent_is_installed_only_when_it_is_missing(run_worker):
    run_worker()
    output, calls = run_worker()
    assert calls.count(f"pip install -q {REQUIREMENT}") == 1
    assert calls.count("-u -c") == 2
    assert "the start-up ended with code 0" in output


def test_a_failed_install_names_the_cure(run_worker):
    output, calls = run_worker(PIP_FAILS="1")
    assert "put it in the image" in output and REQUIREMENT in output
    assert "-u -c" not in calls


def test_a_script_that_hangs_is_ended_and_its_output_hides_the_git_password(run_worker):
    secrets = {
        worker.SCRIPT_VARIABLE: "grep git_pass $CLEARML_CONFIG_FILE\r\nexec sleep 60\r\n",
        worker.GIT_VARIABLE: json.dumps({"git_pass": "s3cr3t"}),
    }
    output, _ = run_worker(max_spin_up_s=2, **secrets)
    assert 'agent.git_pass = "********"' in output
    assert "max_spin_up_time_min" in output


def test_the_extra_conf_is_expanded_as_a_here_document_is(run_worker):
    lines = {
        'a = "$PLACE/${PLACE}/${NONE:-x}"': 'a = "here/here/x"',
        "b = $(echo 7)`echo 8`": "b = 78",
        r'c = "\$PLACE \${LATER}"': 'c = "$PLACE ${LATER}"',
        "d = ${agent.a} ${?PLACE}": "d = ${agent.a} ${?PLACE}",
        'e = "pa$sw0rd"': 'e = "pa"',
        "EOF": "EOF",
    }
    secrets = {worker.CONF_VARIABLE: "\r\n".join(lines), worker.SCRIPT_VARIABLE: "cat $CLEARML_CONFIG_FILE"}
    output, _ = run_worker(PLACE="here", **secrets)
    assert "\n".join(lines.values()) in output
    assert output.count("is not set") == output.count("line 5 of extra_clearml_conf") == 1
    assert "sw0rd" not in output

    output, _ = run_worker(**{worker.CONF_VARIABLE: 'key = "s3cr3t${"'})
    assert "cannot expand extra_clearml_conf" in output and "s3cr3t" not in output


def test_the_tests_run_a_released_agent_within_the_bounds():
    installed = Version(metadata.version("clearml-agent"))
    assert not installed.is_prerelease
    for version in (
        "0.17.2",
        "1.4.1",
        "1.5.0",
        "1.10.0",
        str(installed),
        "3.99",
        "4.0.0",
        "4.0.15rc0",
        "10.0",
    ):
        assert is_supported(version) == Requirement(REQUIREMENT).specifier.contains(version)
    assert is_supported(str(installed))


@pytest.mark.parametrize(
    ("version", "message"), [("4.0.0", "this is clearml-agent 4.0.0"), ("3.0.3", "not as it was released")]
)
def test_another_agent_fails_at_the_start_with_the_versions_that_work(run_worker, tmp_path, version, message):
    (tmp_path / "other/clearml_agent").mkdir(parents=True)
    (tmp_path / "other/clearml_agent/__init__.py").touch()
    (tmp_path / "other/clearml_agent/version.py").write_text(f"__version__ = {version!r}")
    script = f"export PYTHONPATH={tmp_path}/other; tidemill_python={NODE_PYTHON}"
    output, _ = run_worker(**{worker.SCRIPT_VARIABLE: script})
    assert message in output.splitlines()[-1] and REQUIREMENT in output.splitlines()[-1]
