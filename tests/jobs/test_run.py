"""`tidemill run`, as at a prompt."""

import json
import os
import pty
import signal
import sys
from pathlib import Path

import pytest

from tests.support import eventually

ODD_WORDS = [
    "a b",
    "",
    "'q\"",
    "$HOME",
    "; exit 9",
    "line\nbreak",
    "*",
    "{x}",
    "--cpus",
    "é界",
    "\udcff",
    "\\",
]


def test_streams_come_apart_and_byte_for_byte(shared_home):
    program = (
        "import os; os.write(1, bytes(range(256)) * 200); os.write(2, b'\\xff\\r\\0no newline'); exit(7)"
    )
    done = shared_home.cli("run", "--", "python", "-c", program, code=7, text=False)
    assert done.stdout == bytes(range(256)) * 200
    assert done.stderr.endswith(b"\xff\r\0no newline")


def test_arguments_and_variables_arrive_unchanged(shared_home):
    program = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ), sys.executable]))"
    variables = [f"--env=V{number}={word}" for number, word in enumerate(ODD_WORDS)]
    argv, env, python = json.loads(
        shared_home.cli("run", *variables, "--", "python", "-c", program, *ODD_WORDS).stdout
    )
    assert argv == ODD_WORDS == [env[f"V{number}"] for number in range(len(ODD_WORDS))]
    assert Path(python).parent == Path(sys.executable).parent
    assert (env["TIDEMILL_ATTEMPT"], env["TIDEMILL_RANK"], env["TIDEMILL_NODES"]) == ("1", "0", "1")
    assert env["TIDEMILL_JOB_ID"] == shared_home.client.jobs()[-1].id


@pytest.mark.parametrize(
    ("args", "code", "words"),
    [
        (["kill -USR1 $$"], 128 + signal.SIGUSR1, ""),
        (["--", "no-such-program", "x"], 127, "no-such-program"),
        (["--env", "PATH=/missing", "--", "sleep", "0"], 127, "sleep"),
        (["--timeout", "0.3s", "--", "sleep", "60"], 124, "time"),
        (["--setup", "echo broken setup >&2; exit 3", "true"], 3, "broken setup"),
        (["--cpus", "5", "true"], 2, "5 cpus"),
        (["--after", "nothing", "true"], 2, "nothing"),
    ],
)
def test_exit_codes(shared_home, args, code, words):
    assert words in shared_home.cli("run", *args, code=code).stderr


def test_outputs_come_back_into_the_workdir_also_on_failure(shared_home):
    shared_home.write("project/in.txt", "data")
    shared_home.cli("run", "--workdir", "project", "mkdir out; cp in.txt out/partial; exit 3", code=3)
    assert (shared_home.work / "project/out/partial").read_text() == "data"


def test_each_attempt_is_streamed_and_kept(shared_home):
    script = 'echo "try $TIDEMILL_ATTEMPT"; test $TIDEMILL_ATTEMPT = 2'
    done = shared_home.cli("run", "--name", "twice", "--retries", "3", script)
    assert done.stdout == "try 1\ntry 2\n"
    assert "attempt 2 starts (attempt 1: exit code 1)" in done.stderr
    assert shared_home.cli("logs", "--attempt", "1", "twice").stdout == "try 1\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_cancels_and_still_brings_the_outputs(shared_home, number):
    run = shared_home.start(
        "run", "trap 'echo saved > last; echo bye; exit 1' TERM; echo $TIDEMILL_JOB_ID; sleep 60 & wait"
    )
    job = shared_home.client.job(run.stdout.readline().strip())
    run.send_signal(number)
    assert run.communicate(timeout=30)[0] == "bye\n"
    assert (run.returncode, job.state) == (128 + number, "cancelled")
    assert (shared_home.work / "last").read_text() == "saved\n"


@pytest.mark.parametrize(
    "leave", [lambda run: run.send_signal(signal.SIGHUP), lambda run: run.stdout.close()]
)
def test_a_hang_up_or_a_closed_pipe_detaches(shared_home, tmp_path, leave):
    run = shared_home.start("run", f"until test -e {tmp_path}/go; do echo $TIDEMILL_JOB_ID; sleep 0.05; done")
    job = shared_home.client.job(run.stdout.readline().strip())
    leave(run)
    assert run.wait(30) in (128 + signal.SIGHUP, 128 + signal.SIGPIPE)
    assert f"tidemill logs -f {job.id}" in run.stderr.read()
    (tmp_path / "go").touch()
    assert job.wait(30).state == "succeeded"


def test_it_says_why_it_waits(shared_home):
    first = shared_home.client.submit("sleep 60")
    run = shared_home.start("run", "--after", first.id, "true")
    assert f"job {first.id}" in run.stderr.readline()
    first.cancel()
    assert "cancelled" in run.communicate(timeout=30)[1]
    assert run.returncode == 125


def test_an_array_prints_in_order_and_exits_with_its_first_failure(shared_home):
    script = "sleep 0.$((3 - TIDEMILL_INDEX)); echo $TIDEMILL_INDEX | tee n; exit $((TIDEMILL_INDEX * 5))"
    done = shared_home.cli("run", "--name", "trio", "--array", "3", script, code=5)
    assert done.stdout == "0\n1\n2\n"
    assert "1 succeeded, 2 failed" in done.stderr
    assert (shared_home.work / "trio.2/n").read_text() == "2\n"


def test_a_terminal_gets_a_progress_bar(shared_home):
    for args in (["run", "--name", "bar", "--array", "2", "sleep $((TIDEMILL_INDEX * 60))"], ["wait", "bar"]):
        screen, terminal = pty.openpty()
        process = shared_home.start(*args, stderr=terminal, env={"TERM": "xterm"})
        os.close(terminal)
        with open(screen, "rb", buffering=0) as shown:
            eventually(lambda: b"[##########..........] 1/2" in shown.read(4096), "half a bar")
            process.kill()
