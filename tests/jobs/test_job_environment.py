"""Besides its files, a job finds what it would at the prompt, or the submit says that it will not."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.homes import LOCAL_CONFIG
from tests.support.servers import TeamServer

PRINT_VARIABLES = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]


def variables(home, *options, **settings):
    return json.loads(home.cli("run", *options, "--", *PRINT_VARIABLES, **settings).stdout)


def files_holding(folder, text):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix not in (".stdout", ".out"))
    return [path for path in paths if text.encode() in path.read_bytes()]


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True).strip()


def test_a_job_has_its_own_shells_variables_and_not_the_controllers(make_home):
    home = make_home(LOCAL_CONFIG)
    first = {"HF_HOME": "/first", "https_proxy": "http://127.0.0.1:1", "ONLY_FIRST": "1"}
    second = {"HF_HOME": "/second", "LD_LIBRARY_PATH": "/opt/second", "ODD": "a\nb \udcff", "EMPTY": ""}
    assert first.items() <= variables(home, env=first).items()
    seen = variables(home, env={**second, "https_proxy": None})
    assert second.items() <= seen.items()
    assert not {"https_proxy", "ONLY_FIRST"} & seen.keys()


def test_inherited_values_outlast_the_controller_but_are_never_written_plainly(make_home):
    home, value = make_home(LOCAL_CONFIG), "kept-like-a-secret-8c1f"
    first = home.submit("--", "sleep", "600")
    job = home.submit("--after-any", first, "--", "sh", "-c", "echo $API_KEY | rev", env={"API_KEY": value})
    home.kill_controller()
    home.cli("cancel", first)
    home.cli("wait", job)
    assert home.cli("logs", job).stdout == value[::-1] + "\n"
    assert value not in home.cli("show", "--json", job).stdout
    assert files_holding(home.path, value) == []


def test_a_team_server_is_sent_none_and_heeds_none(make_home):
    home = make_home({"pools": {"here": {"provider": "local", "allow_remote": True}}})
    server = TeamServer(home)
    home.write("train.py", "import os; print(os.environ.get('WANDB_PROJECT'))")
    result = home.cli("run", "--", "python", "train.py", env={**server.env("ada"), "WANDB_PROJECT": "mine"})
    assert result.stdout == "None\n"
    assert "WANDB_PROJECT. Pass each as in `--env " in result.stderr
    body = {"requests": [{"spec": {"command": ["printenv", "SENT"]}}], "inherited": {"SENT": "1"}}
    (job,) = server.http("ada").post("/submissions", json=body).json()["ids"]
    assert server.http("ada").get(f"/jobs/{job}/wait").json()["exit_code"] == 1
    server.close()


def test_nothing_is_said_of_variables_that_the_job_has(shared_home):
    shared_home.write("train.py", "import os; print(os.environ['WANDB_PROJECT'])")
    result = shared_home.cli("run", "--", "python", "train.py", env={"WANDB_PROJECT": "mine"})
    assert (result.stdout, result.stderr) == ("mine\n", "")


def test_a_job_that_submits_passes_on_nothing_that_describes_itself(shared_home):
    outer = {
        "TIDEMILL_JOB_ID": "99",
        "TIDEMILL_GIT_COMMIT": "abc",
        "TIDEMILL_THREADS": "7",
        "OMP_NUM_THREADS": "7",
    }
    seen = variables(shared_home, env=outer)
    assert seen["TIDEMILL_JOB_ID"] != "99"
    assert not {"TIDEMILL_GIT_COMMIT", "OMP_NUM_THREADS"} & seen.keys()


@pytest.mark.parametrize("umask", [0o077, 0o002])
def test_a_job_has_the_submitters_umask(shared_home, umask):
    assert int(shared_home.cli("run", "--", "sh", "-c", "umask", umask=umask).stdout, 8) == umask


@pytest.mark.parametrize("command", ["run", "submit"])
def test_input_that_the_job_will_not_get_is_named_and_left_unread(shared_home, command):
    with open(shared_home.write("input.txt", "1\n2\n")) as file:
        assert "piped or redirected" in shared_home.cli(command, "--", "cat", stdin=file).stderr
        assert os.lseek(file.fileno(), 0, os.SEEK_CUR) == 0
    assert "piped or redirected" not in shared_home.cli(command, "--", "cat").stderr


NO_THREAD_VARIABLES = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"])


@pytest.mark.parametrize(
    ("options", "own", "expected"),
    [
        ([], {}, [None, None, None]),
        (["--cpus", "2"], {}, ["2", "2", "2"]),
        (["--cpus", "0.5"], {}, ["1", "1", "1"]),
        (["--cpus", "2"], {"OMP_NUM_THREADS": "5"}, ["5", None, None]),
        (["--cpus", "2", "--env", "MKL_NUM_THREADS=5"], {}, ["2", "5", "2"]),
    ],
)
def test_threads_follow_stated_cpus_unless_the_user_chose(shared_home, options, own, expected):
    seen = variables(shared_home, *options, env={**NO_THREAD_VARIABLES, **own})
    assert [seen.get(name) for name in NO_THREAD_VARIABLES] == expected


def test_a_members_matrix_product_takes_one_thread(shared_home):
    program = "import numpy, psutil; a = numpy.eye(300); a @ a; print(psutil.Process().num_threads())"
    job = shared_home.submit("--array", "1", "--", sys.executable, "-c", program, env=NO_THREAD_VARIABLES)
    shared_home.cli("wait", job)
    assert shared_home.cli("logs", f"{job}.0").stdout == "1\n"


def test_the_job_and_its_record_know_the_commit_and_whether_there_were_edits(shared_home):
    def record():
        job = shared_home.submit("--", "sh", "-c", "echo $TIDEMILL_GIT_COMMIT")
        shared_home.cli("wait", job)
        view = shared_home.json("show", job)
        assert shared_home.cli("logs", job).stdout.strip() == (view["git_commit"] or "")
        return view["git_commit"], view["git_dirty"]

    work = shared_home.write("train.py", "print(1)").parent
    git(work, "init", "--quiet")
    assert record() == (None, None)
    git(work, "add", ".")
    git(work, "commit", "--quiet", "--message", "First")
    commit = git(work, "rev-parse", "HEAD")
    assert record() == (commit, False)
    shared_home.write("helper.py", "print(2)")
    assert record() == (commit, True)


def test_every_option_is_on_record_but_no_secrets_value(shared_home):
    shared_home.write("keys.env", "WANDB_API_KEY=from-a-file-51e0\n")
    shared_home.write("pyproject.toml", '[tool.tidemill]\nretries = 2\ntimeout = "2h"\n')
    options = [
        "--timeout",
        "90m",
        "--output",
        "*.pt",
        "--env",
        "SEED",
        "--secret",
        "TOKEN",
        "--env-file",
        "keys.env",
    ]
    line = "echo $SEED $TOKEN $WANDB_API_KEY | rev"
    job = shared_home.submit(*options, line, env={"SEED": "7", "TOKEN": "from-a-shell-9d2a"})
    shared_home.cli("wait", job)
    assert shared_home.cli("logs", job).stdout[-2::-1] == "7 from-a-shell-9d2a from-a-file-51e0"
    assert shared_home.json("show", job)["options"] == {
        "retries": 2,
        "timeout": "90m",
        "output": ["*.pt"],
        "env": {"SEED": "7"},
        "secret": ["TOKEN"],
        "env_file": ["keys.env"],
    }
    assert "--timeout 90m" in (shown := shared_home.cli("show", job).stdout)
    assert "from-a-" not in shown
    assert files_holding(shared_home.path, "from-a-file-51e0") == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--market", "spot"], "has no spot market"), (["--instance-type", "g5.*"], "has no g5.*")],
)
def test_a_refusal_blames_size_only_where_that_is_the_cause(shared_home, options, cause):
    refusal = shared_home.cli("submit", *options, "--", "true", code=2).stderr
    assert f"No pool allows a job with {' '.join(options)}" in refusal
    assert cause in refusal
    assert "Ask for less" not in refusal
    assert "Ask for less" in shared_home.cli("submit", "--cpus", "4000", "--", "true", code=2).stderr
