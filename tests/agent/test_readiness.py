"""What an agent does before its first job. tests/fleet/test_images.py shows the rest."""

import os
import pwd
import signal
import sys

import pytest

from tests.support import eventually, require
from tests.support.nodes import NodeRig, is_running


def connect_as_cloud(node, home):
    alteration = f"lease.LEASE_FILE = {str(home / 'lease')!r}"
    node.start_altered_agent(alteration, env={"HOME": str(home), "PATH": "/usr/bin:/bin", "SSH_TTY": "x"})
    return node.connect()


@pytest.mark.parametrize(
    ("profile", "expected"),
    [
        ("echo hello; export A='one\ntwo=2'", "one\ntwo=2"),
        ("export A=any; case $- in *i*) export A=interactive ;; esac", "interactive"),
        ("export A=any; case $- in *i*) exec true ;; esac", "any"),
        ("export A=any; read answer", "any"),
        ("export A=any; exit 1", ""),
    ],
)
def test_a_cloud_job_has_a_logins_variables(tmp_path, profile, expected):
    require(pwd.getpwuid(os.getuid()).pw_shell.endswith("/bash"), "needs bash as the login shell")
    (tmp_path / ".bash_profile").write_text(profile)
    with NodeRig(tmp_path, lease_s=60) as node:
        connect_as_cloud(node, tmp_path)
        assert node.printed('printf %s "$A$SSH_TTY"') == expected


def test_a_gpu_job_does_not_run_on_a_cloud_node_that_lacks_its_device(tmp_path):
    with NodeRig(tmp_path, lease_s=60) as node:
        (node.directory / "gpus").write_text("0")
        assert connect_as_cloud(node, tmp_path).gpus == 1
        assert node.printed("echo $CUDA_VISIBLE_DEVICES", gpu_devices=[0]) == "0\n"
        ended = node.run("true", gpu_devices=[0, 1])
        assert ended.outcome == "error"
        assert "only 1 of its GPUs" in ended.detail


def restart(node, *pids):
    for pid in (node.agent_pid, *pids):
        os.kill(pid, signal.SIGKILL)
        eventually(lambda pid=pid: not is_running(pid))
    node.start_altered_agent(
        "from tidemill.agent.system import transient_state; transient_state.boot_id = lambda: 'next'"
    )
    return node.connect()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux names its boots")
@pytest.mark.parametrize(
    ("setup", "runs", "problem"),
    [
        ("touch pids", 1, ""),
        ("sleep 600 & echo $! >pids", 2, ""),
        ("mkdir once || exit 7; sleep 600 & echo $! >pids", 2, "exited with code 7"),
    ],
)
def test_a_setup_is_repeated_only_if_a_restart_undid_it(tmp_path, setup, runs, problem):
    with NodeRig(tmp_path, setup=f"echo run >>runs; {setup}") as node:
        node.connect()
        node.disconnect()
        hello = restart(node, *map(int, (node.directory / "pids").read_text().split()))
        assert (node.directory / "runs").read_text() == "run\n" * runs
        assert problem in hello.problem if problem else not hello.problem
