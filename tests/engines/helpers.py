"""What the tests of real engines share."""

import json
import os
import shutil
from pathlib import Path

import psutil

from tests.support import eventually
from tests.support.environment import GUARD_FOLDER

EXAMPLES = Path(__file__).parents[2] / "examples/engines"
GUARD = f"{GUARD_FOLDER}/sitecustomize.py"
CONFIG = "pools:\n  here: {provider: local, cpus: 4, memory: 8GiB, max_nodes: 2, idle_timeout: 1h}\n"
# An engine starts in seconds, and in a minute on a machine that is crowded.
PATIENCE_S = 200
QUICK_PACE = {"TIDEMILL_ENGINE_GROW_AFTER_S": "0.1", "TIDEMILL_ENGINE_IDLE_S": "1"}
# clearml-agent holds requests at a version that warns of chardet 7, and Ray imports requests.
NO_REQUESTS_WARNING = {"PYTHONWARNINGS": "ignore:urllib3 ("}
# For programs that the tests submit. They report by JSON lines, and wait for files as their cue.
PRELUDE = """
import json, os, pathlib, sys, time
def report(**facts):
    print(json.dumps(facts))
def cue(name):
    return pathlib.Path(os.environ["CUES"], name)
def until(check):
    while not check():
        time.sleep(0.1)
"""


def guarded(**env):
    """A job inherits little, so the network guard is handed to it."""
    return {"PYTHONPATH": os.environ["PYTHONPATH"], **NO_REQUESTS_WARNING, **env}


def copy_examples(home):
    shutil.copytree(EXAMPLES, home.work, dirs_exist_ok=True)


def submit_program(home, source, **options):
    home.write("src/program.py", PRELUDE + source)
    home.write("src/beside.py", "import os\n\ndef rank():\n    return int(os.environ['TIDEMILL_RANK'])\n")
    env = guarded(CUES=str(home.path.parent), **QUICK_PACE)
    return home.client.submit(["python", "src/program.py"], env=env, **options)


def give_cue(home, name):
    (home.path.parent / name).touch()


def reported(job, key):
    """Waits until the job's program has reported it."""

    def find():
        is_over = job.state not in ("queued", "running")
        lines = [line for line in job.logs("stdout").split("\n")[:-1] if line.startswith("{")]
        found = [facts for facts in map(json.loads, lines) if key in facts]
        assert found or not is_over, f"{job.reason}\n{job.logs()}"
        return found

    return eventually(find, lambda: f"{key} from {job.info()}\n{job.logs()}", timeout_s=PATIENCE_S)[0][key]


def exit_codes(job):
    """By rank; None for one that runs."""
    return {row.rank: row.exit_code if row.ended_at else None for row in job.info().history}


def wait_for_ranks(job, check):
    eventually(lambda: check(exit_codes(job)), lambda: f"ranks of {job.info()}", timeout_s=PATIENCE_S)


def runner_of(home, job, rank):
    def is_it(process):
        try:
            env = process.environ()
            is_runner = any(word.endswith("/runner.py") for word in process.cmdline())
        except psutil.Error:
            return False
        return is_runner and (env["TIDEMILL_JOB_ID"], env["TIDEMILL_RANK"]) == (job.id, str(rank))

    return next(filter(is_it, home.processes()))


def family(home, job):
    runners = [runner_of(home, job, rank) for rank, code in exit_codes(job).items() if code is None]
    return [process for runner in runners for process in (runner, *runner.children(recursive=True))]


def listening_hosts(processes):
    ids = {process.pid for process in processes}
    listeners = [c for c in psutil.net_connections("tcp") if c.status == "LISTEN" and c.pid in ids]
    return {listener.laddr.ip.removeprefix("::ffff:") for listener in listeners}


def assert_nothing_left(home, processes):
    assert not [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
    eventually(lambda: not list(home.path.glob("local/*/work/*/scratch/engine")), "the folders to go")
