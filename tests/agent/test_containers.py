import json
import os
import signal
import sys

import pytest

from tests.support.containers import IMAGE, own_podman, podman
from tests.support.nodes import NodeRig
from tidemill.protocol.messages import Stop


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    folder = tmp_path_factory.mktemp("podman")
    with own_podman(folder), NodeRig(folder, capacity_memory_bytes=200 << 20) as rig:
        rig.connect()
        yield rig


@pytest.mark.system
def test_a_job_runs_in_its_image_with_its_files_setup_and_secret(node):
    ended = node.run(
        'test -e /usr || tool "$A" "$TOKEN"; cat in > out; echo e >&2; exit 4',
        image=IMAGE,
        snapshot=node.tree({"in": b"data", "tool": b'#!/bin/sh\necho "$1|$2"'}),
        setup="cat tool > $TIDEMILL_ENV/bin/tool; chmod +x $TIDEMILL_ENV/bin/tool",
        env={"A": "a b\n'c'"},
        secrets={"TOKEN": "hush"},
    )
    assert (ended.exit_code, node.log(ended.key), node.log(ended.key, "stderr")) == (
        4,
        b"a b\n'c'|hush\n",
        b"e\n",
    )
    assert node.files(ended.outputs) == {"out": b"data"}


@pytest.mark.system
def test_the_user_has_a_name_though_the_image_has_no_entry_for_it(node):
    printed = node.printed('whoami || echo "no entry for $USER, $LOGNAME"', image=IMAGE)
    assert printed == "no entry for root, root\n"


@pytest.mark.system
@pytest.mark.parametrize("outcome", ["stopped", "lost", "out-of-memory"])
def test_the_container_ends_with_its_attempt(node, outcome):
    grow = "x=x; while [ ${#x} -lt 200000000 ]; do x=$x$x; done;" if outcome == "out-of-memory" else ""
    key = node.start(f"trap '' TERM; echo up; {grow} sleep 60; :", image=IMAGE, grace_s=0.1)
    node.first_line(key)
    if outcome == "stopped":
        node.send(Stop(key))
    elif outcome == "lost":
        os.kill(node.agent_pid, signal.SIGKILL)
    assert node.ending(key).outcome == outcome
    assert podman("ps", "--all", "--quiet") == ""


def test_docker_gets_gpus_the_user_and_only_a_secrets_name(tmp_path, monkeypatch):
    """A stand-in for Docker prints how it was called."""
    docker = tmp_path / "docker"
    docker.write_text(
        f"#!{sys.executable} -S\nimport json, os, sys\nprint(json.dumps([sys.argv, os.getenv('TOKEN')]))"
    )
    docker.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with NodeRig(tmp_path) as node:
        (node.directory / "gpus").write_text("4 6")
        node.connect()
        argv, token = json.loads(
            node.printed(["run", "-x"], image="img", gpu_devices=[1], secrets={"TOKEN": "hush"})
        )
        user = f"--user={os.getuid()}:{os.getgid()}"
        assert {'--gpus="device=6"', "--env=CUDA_VISIBLE_DEVICES=0", "--env=TOKEN", user} <= set(argv)
        assert (argv[-3:], token) == (["img", "run", "-x"], "hush")
        assert "hush" not in str(argv)


def test_without_an_engine_it_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with NodeRig(tmp_path) as node:
        node.connect()
        ended = node.run(["true"], image="img")
        assert ended.outcome == "error"
        assert "needs Docker or Podman" in ended.detail
