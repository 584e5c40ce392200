"""A container that is stopped from outside. The stand-ins say what Docker 20.10 and systemd 252 do."""

import os
import signal
import time

import pytest

from tests.support import eventually

RESTARTED = 'time="2026-12-31T20:48:39Z" level=error msg="error waiting for container: unexpected EOF"'


@pytest.fixture
def programs(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def write(**scripts):
        for name, script in scripts.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)

    return write


def test_a_container_is_lost_if_its_engine_or_its_host_stopped_it(programs, new_host, tmp_path):
    programs(docker='[ "$1" = run ] || exit 0; for last; do :; done; eval "$last"', systemctl="echo 1")
    host = new_host()
    commands = ["true", "exit 125", f"echo '{RESTARTED}' >&2; exit 125"]
    assert [host.run(each, image="img").outcome for each in commands] == ["exited", "exited", "lost"]
    programs(systemctl=f"echo {int((time.monotonic() + 600) * 1e6)}")  # when Docker was last stopped
    assert host.run("true", image="img").outcome == "lost"

    programs(systemctl=f"echo stopping; touch {tmp_path}/asked")
    key = host.start("true", image="img")
    eventually((tmp_path / "asked").exists, "the question")
    assert host.run("sleep 0.3").outcome == "exited"
    os.kill(host.agent_pid, signal.SIGTERM)
    assert host.ending(key).outcome == "lost"
