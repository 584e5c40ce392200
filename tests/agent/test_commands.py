import json
import os
import sys

import pytest

from tests.support import eventually, require
from tests.support.nodes import NodeRig
from tidemill.common.attempt_key import AttemptKey
from tidemill.links import log_path
from tidemill.protocol.messages import Funding, Release, Stop

AWKWARD = ["a b", "", "'\"", "$HOME;`id`", "line\nbreak", "ü", os.fsdecode(b"\xff\xfe"), "*", "-n"]
SHOW = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"


def seen_by_job(node, *arguments, **fields):
    return json.loads(node.printed([sys.executable, "-X", "utf8", "-c", SHOW, *arguments], **fields))


def test_streams_stay_apart_and_whole(node):
    ended = node.run(r"printf 'a\0\377'; echo one >&2; echo two > /dev/stderr; exit 3")
    assert (ended.outcome, ended.exit_code, ended.outputs) == ("exited", 3, "")
    assert node.log(ended.key) == b"a\0\xff"
    assert node.log(ended.key, "stderr") == b"one\ntwo\n"


def test_an_empty_stream_has_no_file(node):
    ended = node.run(["true"], key=AttemptKey("70.3", 2, 1))
    assert log_path(node.logs_dir, ended.key, "stdout").parent == node.logs_dir / "70"
    assert not (node.logs_dir / "70").exists()


def test_arguments_and_variables_arrive_byte_for_byte(node):
    env = {f"V{number}": value for number, value in enumerate(AWKWARD)}
    arguments, environ = seen_by_job(node, *AWKWARD, env=env)
    assert arguments == AWKWARD
    assert env.items() <= environ.items()


def test_a_job_gets_its_own_variables_and_not_the_controllers(node):
    _, env = seen_by_job(node, path="/submitter/bin:/usr/bin")
    assert not {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "TIDEMILL_HOME", "PYTHONPATH"} & env.keys()
    assert (env["PATH"], env["CUDA_VISIBLE_DEVICES"]) == ("/submitter/bin:/usr/bin", "")
    assert env["PYTHONUNBUFFERED"] == "1"
    node.printed('test -d "$TIDEMILL_SCRATCH" -a -d "$TIDEMILL_CHECKPOINT" -a -d "$TIDEMILL_ENV"')


def test_gpus_are_counted_among_the_nodes_own(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2,7")
    with NodeRig(tmp_path) as node:
        assert node.connect().gpus == 3
        assert node.printed("echo $CUDA_VISIBLE_DEVICES", gpu_devices=[0, 2]) == "5,7\n"


@pytest.mark.parametrize(
    ("argv", "env", "exit_code", "words"),
    [
        (["no-such-program"], {}, 127, "command not found"),
        (["true"], {"PATH": "/missing"}, 127, "PATH is /missing"),
        (["./absent"], {}, 127, "no such file"),
        (["./plain"], {}, 126, "Permission denied"),
        (["true", "x" * (3 << 20)], {}, 126, "too long"),
    ],
)
def test_a_command_that_cannot_run_says_why(node, argv, env, exit_code, words):
    ended = node.run(argv, env=env, snapshot=node.tree({"plain": b"echo"}))
    assert (ended.outcome, ended.exit_code) == ("exited", exit_code)
    assert words in ended.detail
    assert words.encode() in node.log(ended.key, "stderr")


@pytest.mark.parametrize("fields", [{"env": {"A=B": "c"}}, {"env": {"A": "\0"}}, {"in_place": "/missing"}])
def test_a_senseless_start_is_an_error(node, fields):
    ended = node.run(["true"], **fields)
    assert ended.outcome == "error"
    assert ended.detail.startswith("it could not be started: ")


def test_a_job_inherits_no_descriptor_and_no_ignored_signal(node):
    ended = node.run("yes | head -1; ls /dev/fd/ | wc -l")
    assert (node.log(ended.key).split(), node.log(ended.key, "stderr")) == ([b"y", b"4"], b"")


def test_a_signal_is_named(node):
    ended = node.run("kill -SEGV $$")
    assert (ended.outcome, ended.exit_code, ended.detail) == ("exited", 139, "it was killed by SIGSEGV")


def test_a_timeout_is_no_success_even_after_a_clean_exit(node):
    ended = node.run("trap 'echo bye; exit 0' TERM; sleep 60 & wait", timeout_s=0.3)
    assert (ended.outcome, node.log(ended.key)) == ("timed-out", b"bye\n")


def test_a_start_runs_once_however_often_it_is_sent(node, tmp_path):
    key = AttemptKey("once", 1, 0)
    for _ in range(2):
        node.start(f"echo ran >> {tmp_path}/count", key=key)
    node.ending(key)
    node.send(Release(key))
    node.start(f"echo ran >> {tmp_path}/count", key=key)
    node.run("sleep 0.05")
    assert (tmp_path / "count").read_text() == "ran\n"


def test_a_stop_may_come_before_its_start(node, tmp_path):
    key = AttemptKey("early", 1, 0)
    node.send(Stop(key))
    node.start(f"touch {tmp_path}/ran", key=key)
    assert node.ending(key).outcome == "stopped"
    node.run("sleep 0.05")
    assert not (tmp_path / "ran").exists()


def test_a_secret_reaches_the_job_and_no_file_or_command_line(node):
    secret = os.urandom(8).hex()
    key = node.start("echo ${#TOKEN}; ps axww; sleep 60", secrets={"TOKEN": secret}, setup="true")
    assert node.first_line(key) == "16"
    eventually(lambda: b"ps axww" in node.log(key))
    files = [path for path in node.directory.parent.parent.rglob("*") if path.is_file()]
    assert not [path for path in files if secret.encode() in path.read_bytes()]
    node.send(Stop(key))
    node.ending(key)


def test_funding_ends_only_those_whose_money_is_gone(tmp_path):
    with NodeRig(tmp_path) as node:
        node.connect()
        poor, rich = (node.start("echo up; sleep 60", user=user) for user in ("poor", "rich"))
        node.send(Funding(users_for_s={"poor": 0.1}))
        assert node.ending(poor).outcome == "unfunded"
        assert node.run(["true"], user="poor").outcome == "unfunded"
        assert node.run(["true"], user="rich").outcome == "exited"
        node.send(Funding(fleet_for_s=0.1))
        node.disconnect()
        node.connect()
        assert node.ending(rich).outcome == "unfunded"


def test_a_log_is_cut_at_its_limit_and_says_so(tmp_path):
    with NodeRig(tmp_path, max_log_bytes=100 << 10) as node:
        node.connect()
        ended = node.run("head -c 1048576 /dev/zero; echo fine >&2")
        note = "924 KiB of stdout were cut: the limit is 100 KiB (log_size)"
        assert (ended.exit_code, ended.detail) == (0, note)
        assert node.log(ended.key) == bytes(100 << 10) + f"\ntidemill: {note}\n".encode()
        assert node.log(ended.key, "stderr") == b"fine\n"


def test_the_agent_runs_on_python_3_9(tmp_path):
    python = os.environ.get("TIDEMILL_TEST_PYTHON39")
    require(python, "needs TIDEMILL_TEST_PYTHON39")
    with NodeRig(tmp_path) as node:
        node.agent_command("start", python)
        node.connect()
        command = "cat in > out; echo 1 > $TIDEMILL_CHECKPOINT/c; seq 9999; setsid sleep 60 & sleep 60"
        snapshot = node.tree({"in": b"data", **{f"f{number}": b"" for number in range(50)}})
        key = node.start(command, snapshot=snapshot, setup="echo setup", checkpoint_every_s=0.1)
        assert node.files(node.hear("checkpointed").manifest) == {"c": b"1\n"}
        node.send(Stop(key))
        ended = node.ending(key)
        assert (ended.outcome, node.files(ended.outputs)) == ("stopped", {"out": b"data"})
        assert node.log(key).endswith(b"9999\n")
        assert (node.directory / "agent.log").read_text() == ""
