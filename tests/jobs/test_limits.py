"""Jobs that use too much, and what is kept of them."""

import os
import shutil
import subprocess

import pytest

from tests.support import eventually, require
from tests.support.homes import LOCAL_CONFIG

CONFIG = """
pools:
  here: {provider: local, cpus: 4, memory: 256MiB, max_nodes: 1}
limits: {log_size: 64KiB, output_size: 1MiB}
"""


def hog(mib, seconds):
    return ["python", "-c", f"import time; held = b'x' * ({mib} << 20); time.sleep({seconds})"]


def test_a_job_may_pass_its_memory_until_the_node_is_short(shared_home):
    client = shared_home.client
    neighbour = client.submit(hog(1, 600), memory="64MiB")
    assert client.submit(hog(64, 1), memory="16MiB").wait(30).state == "succeeded"
    greedy = client.submit(hog(300, 600), memory="16MiB").wait(30)
    assert greedy.state == "failed"
    assert "memory" in greedy.reason
    assert (neighbour.state, neighbour.attempts) == ("running", 1)


def test_a_cut_log_and_cut_outputs_are_stated(shared_home):
    script = "head -c 200000 /dev/zero; head -c 2000000 /dev/zero > huge; echo ok > small"
    done = shared_home.cli("run", "--memory", "64MiB", script, code=None)
    assert done.stdout.count("\0") == 64 << 10
    assert "cut" in done.stderr
    assert "huge" in done.stderr
    assert "failed: Tidemill could not complete it" in done.stderr
    assert os.listdir() == ["small"]


def test_old_jobs_lose_their_files_but_not_their_record(home):
    home.configure(LOCAL_CONFIG + "retention: 0s")
    job = home.client.submit("echo old; echo old > out").wait(30)
    home.kill_controller()  # a start prunes
    eventually(lambda: "old" not in home.cli("logs", job, code=None).stdout, "the log to be pruned")
    assert job.state == "succeeded"
    assert "retention" in home.cli("fetch", job, code=None).stderr


@pytest.mark.system
def test_a_job_that_fills_the_disk_fails_saying_so_and_the_rest_run(home):
    can_mount = shutil.which("unshare") and subprocess.run(["unshare", "-m", "true"]).returncode == 0
    require(can_mount, "needs root, to give the node a small disk")
    home.configure("pools: {here: {provider: local, cpus: 1, memory: 1GiB, max_nodes: 1}}")
    (home.path / "local").mkdir()
    small_disk = f'mount -t tmpfs -o size=64m none {home.path}/local && exec "$@"'
    home.cli("status", prefix=["unshare", "-m", "sh", "-c", small_disk, "sh"])
    filler = home.client.submit("head -c 100000000 /dev/zero > filling")
    rest = home.client.submit("head -c 5000000 /dev/zero > out", array=2)
    assert rest.wait(60).state == "succeeded"
    assert filler.state == "failed"
    assert "disk" in filler.reason
