"""--checkpoint, and fetching a checkpoint or a snapshot."""

import os

import pytest

from tests.jobs.test_files import contents, ran
from tests.support import eventually
from tidemill.model.errors import InputError, NotFoundError

TRAIN = """
mkdir -p checkpoints; step=$(cat checkpoints/step 2>/dev/null || echo 0)
printf $((step + 1)) > checkpoints/step; touch checkpoints/epoch-$step; [ $step = 2 ]
"""


def test_a_script_that_saves_to_its_own_folder_resumes_unchanged(shared_home):
    shared_home.write(".gitignore", "checkpoints/")
    shared_home.cli("run", "--retries", 2, "--checkpoint", "./checkpoints/", TRAIN)
    assert contents(shared_home.work / "checkpoints") == {
        "step": "3",
        **dict.fromkeys(["epoch-0", "epoch-1", "epoch-2"], ""),
    }


def test_a_retry_by_hand_resumes_too(shared_home):
    job = shared_home.client.submit(TRAIN, checkpoint="checkpoints", retries=1).wait(60)
    assert job.state == "failed"
    job.retry()
    assert job.wait(60).state == "succeeded"


@pytest.mark.parametrize("exit_code", [0, 3])
def test_the_last_checkpoint_is_fetched_however_the_job_ended(shared_home, exit_code):
    script = f"printf best > $TIDEMILL_CHECKPOINT/best.pt; printf last | tee last.pt log; exit {exit_code}"
    job = shared_home.client.submit(script, checkpoint="last.pt").wait(60)
    shared_home.cli("fetch", job.id, "--checkpoint", "--to", "saved")
    assert contents(shared_home.work / "saved") == {"best.pt": "best", "last.pt": "last"}


def test_a_checkpoint_is_fetched_while_the_job_runs_and_after_a_cancel(shared_home):
    script = "trap 'printf 2 > step; exit' TERM; printf 1 > step; sleep 60 & wait"
    job = shared_home.client.submit(script, checkpoint="step", checkpoint_every=0.1)
    eventually(lambda: shared_home.client.connection.get(f"/jobs/{job.id}/checkpoint"), "a checkpoint")
    job.fetch(checkpoint=True)
    assert contents(shared_home.work) == {"step": "1"}
    job.cancel()
    job.wait(60).fetch(checkpoint=True)
    assert contents(shared_home.work) == {"step": "2"}


def test_members_and_ranks_get_folders(shared_home):
    script = "printf $TIDEMILL_INDEX$TIDEMILL_RANK > $TIDEMILL_CHECKPOINT/c"
    ran(shared_home, script, array=2, name="sweep").fetch(checkpoint=True)
    ran(shared_home, "printf $TIDEMILL_RANK > $TIDEMILL_CHECKPOINT/c", nodes=2).fetch(checkpoint=True)
    assert contents(shared_home.work) == {"sweep.0/c": "00", "sweep.1/c": "10", "c": "0", "rank-1/c": "1"}


def test_a_file_of_the_checkpoint_folder_replaces_no_project_file(shared_home):
    shared_home.write("config.json", "mine")
    job = ran(shared_home, "printf its > $TIDEMILL_CHECKPOINT/config.json")
    job.fetch(checkpoint=True)
    assert contents(shared_home.work) == {"config.json": "mine", f"config.job-{job.id}.json": "its"}


def test_the_source_is_what_ran_and_replaces_no_later_edit(shared_home, tmp_path):
    os.utime(shared_home.write("src/code.py", "first"), (1000, 1000))
    job = ran(shared_home, "echo changed > src/code.py; touch result")
    shared_home.write("src/code.py", "second")
    shared_home.cli("fetch", job.id, "--source", "--to", tmp_path / "was")
    assert contents(tmp_path / "was") == {"src/code.py": "first"}
    assert (tmp_path / "was/src/code.py").stat().st_mtime == 1000
    job.fetch(source=True)
    assert contents(shared_home.work / "src") == {"code.py": "second", f"code.job-{job.id}.py": "first"}


def test_what_there_is_not_is_named(shared_home):
    job = ran(shared_home, "true", no_workdir=True)
    with pytest.raises(NotFoundError, match="saved no checkpoint"):
        job.fetch(checkpoint=True)
    with pytest.raises(NotFoundError, match="has no snapshot"):
        job.fetch(source=True)
    with pytest.raises(InputError, match="one at a time"):
        job.fetch(checkpoint=True, source=True)


@pytest.mark.parametrize("path", ["../saves", "/saves", "~/saves", ".", "a/../.."])
def test_a_checkpoint_path_must_lie_within_the_workdir(shared_home, path):
    with pytest.raises(InputError, match="such as 'checkpoints'"):
        shared_home.client.submit("true", checkpoint=path)
