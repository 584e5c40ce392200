"""--resumable and --preemptible, with real processes on a local pool of 4 cpus."""

import pytest

from tests.jobs.test_files import contents
from tests.support import eventually
from tests.support.homes import LOCAL_CONFIG

CONFIG = LOCAL_CONFIG + "limits: {output_size: 1KiB}\n"

# It writes a part for each step. At SIGTERM, or once the gate is open, it saves and exits with 0.
TRAIN = """
import os, pathlib, signal, sys, time
state, gate = pathlib.Path(os.environ["TIDEMILL_CHECKPOINT"], "step"), pathlib.Path(sys.argv[1])
step, stops = int(state.read_text()) if state.exists() else 0, []
signal.signal(signal.SIGTERM, lambda *_: stops.append(True))
pathlib.Path(f"part-{step}").write_text(str(step))
with open("log", "a") as log:
    print(step, file=log)
pathlib.Path("stale").unlink(missing_ok=True)
print("from", step, flush=True)
while not (stops or gate.exists()):
    time.sleep(0.02)
state.write_text(str(step + 1))
"""


def give_way(home, job, attempt=1):
    eventually(lambda: job.info().attempts == attempt and "from" in job.logs(), "the job's first line")
    urgent = home.client.submit("true", cpus=4, priority=1).wait(60)
    assert urgent.state == "succeeded"
    return urgent


def test_a_job_that_gave_way_twice_has_all_its_outputs(shared_home, tmp_path):
    shared_home.write("train.py", TRAIN)
    shared_home.write("stale", "deleted by the first attempt")
    job = shared_home.client.submit(["python", "train.py", str(tmp_path / "gate")], preemptible=True)
    give_way(shared_home, job)
    urgent = give_way(shared_home, job, 2)
    (tmp_path / "gate").touch()
    view = job.wait(60).info()
    assert (view.state, [each.outcome for each in view.history]) == (
        "succeeded",
        [*["stopped"] * 2, "exited"],
    )
    assert job.fetch().deleted == ["stale"]
    job.fetch(tmp_path / "out")
    assert contents(tmp_path / "out") == {"part-0": "0", "part-1": "1", "part-2": "2", "log": "0\n1\n2\n"}
    assert [(x.reason_code, x.checkpoint_bytes, x.checkpoint_problem) for x in view.moves] == [
        ("preempted", 1, None)
    ] * 2
    assert shared_home.client.trace()[-3].resumable == 1
    shown = shared_home.cli("show", job.id).stdout
    assert f"job {urgent.id} has a higher priority" in shown and "after attempt 2, from node-" in shown


@pytest.mark.parametrize(
    ("script", "problem"),
    [
        ("echo from; sleep 60", "it saved nothing new"),
        (
            "trap '' TERM; touch $TIDEMILL_CHECKPOINT/x; echo from; sleep 60",
            "had not exited 0.2s after SIGTERM",
        ),
        ("exec 3> $TIDEMILL_CHECKPOINT/x; echo from; sleep 60", "'x' may be half written"),
        (
            "touch $TIDEMILL_CHECKPOINT/x; echo from; sleep 60",
            "ended with code 143 at SIGTERM without saving",
        ),
    ],
)
def test_show_says_why_a_checkpoint_was_not_saved(shared_home, script, problem):
    job = shared_home.client.submit(
        f"[ $TIDEMILL_ATTEMPT = 2 ] && exit; {script}", preemptible=True, grace=0.2
    )
    give_way(shared_home, job)
    assert job.wait(60).state == "succeeded"
    assert problem in job.info().moves[0].checkpoint_problem
    assert "The job is not moved again" in shared_home.cli("show", job.id).stdout


def test_a_job_that_finishes_its_work_as_it_is_stopped_does_not_add_its_result_twice(shared_home):
    finish = "echo result >> results; exit 0"
    script = f"trap '{finish}' TERM; [ $TIDEMILL_ATTEMPT = 1 ] && echo from && sleep 60; {finish}"
    job = shared_home.client.submit(script, preemptible=True)
    give_way(shared_home, job)
    assert job.wait(60).state == "succeeded"
    job.fetch()
    assert contents(shared_home.work) == {"results": "result\n"}


def test_a_job_does_not_go_on_without_outputs_that_were_left_out(shared_home):
    first = "trap 'touch $TIDEMILL_CHECKPOINT/done' TERM; head -c 2000 /dev/zero > part; echo from; sleep 60"
    job = shared_home.client.submit(
        f"[ $TIDEMILL_ATTEMPT = 2 ] && exit; {first}", preemptible=True, retries=1
    )
    give_way(shared_home, job)
    view = job.wait(60).info()
    assert (view.state, view.exit_code, view.attempts) == ("failed", 125, 1)
    assert "cannot go on from its checkpoint, since 1 of its outputs (the largest: 'part'" in view.reason


def test_a_job_gives_way_across_a_crash_of_the_controller(home, tmp_path):
    home.configure(LOCAL_CONFIG)
    saving, saved = tmp_path / "saving", tmp_path / "saved"
    save = (
        f"touch {saving}; until [ -e {saved} ]; do sleep 0.1; done; echo 7 > $TIDEMILL_CHECKPOINT/step; exit"
    )
    script = f"cat $TIDEMILL_CHECKPOINT/step && exit; trap '{save}' TERM; echo from; sleep 60 & wait"
    job = home.client.submit(script, preemptible=True)
    eventually(lambda: "from" in job.logs(), "the job's first line")
    urgent = home.submit("--cpus", 4, "--priority", 1, "true")
    eventually(saving.exists, "the job to save")
    assert "told to save its checkpoint" in job.info().reason
    home.kill_controller()
    saved.touch()
    assert home.json("wait", job.id) and job.logs() == "7\n"
    assert home.client.job(urgent).info().ended_at < job.info().history[1].started_at
