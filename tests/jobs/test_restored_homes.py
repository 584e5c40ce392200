"""Backups, restores and copies of a home whose jobs run on this machine."""

import contextlib
import shutil
import subprocess
import tarfile

import pytest

from tests.support import eventually
from tests.support.homes import is_alive
from tidemill.api.backups import archive
from tidemill.config.home import Home
from tidemill.files.blobs import BlobStore
from tidemill.files.manifest import read_manifest
from tidemill.store.backup import checkpoints

ONE_AT_A_TIME = "pools:\n  here: {provider: local, cpus: 1, memory: 4GiB}\n"


def until(path):
    return f"until [ -e {path} ]; do sleep 0.05; done"


def back_up_around(home, monkeypatch, meanwhile, step):
    """Makes a backup, and calls `meanwhile` once, right after that step of it."""
    real, pending = getattr(archive, step), [meanwhile]

    def then_more(*arguments, **options):
        result = real(*arguments, **options)
        while pending:
            pending.pop()()
        return result

    with monkeypatch.context() as patch:
        patch.setattr(archive, step, then_more)
        archive.back_up(Home(home.path), home.path.parent / "saved.tar", with_job_files=True)
    return home.path.parent / "saved.tar"


def test_a_job_during_a_backup_leaves_no_log_and_its_id_is_not_reused(home, make_home, monkeypatch):
    home.client.submit("echo first").wait()
    archive = back_up_around(home, monkeypatch, lambda: home.client.submit("echo other").wait(), "copy_store")
    with tarfile.open(archive) as saved:
        assert [name for name in saved.getnames() if name.startswith("logs/")] == ["logs/1/1-1-0.stdout"]

    new, old_id = make_home(), home.client.status().home_id
    new.cli("restore", archive)
    job = new.client.submit("echo own").wait()
    assert (int(job.id) > 2, job.logs()) == (True, "own\n")
    assert new.client.status().home_id == old_id != home.client.status().home_id


@pytest.mark.parametrize("step", ["copy_store", "HomeFiles"])
def test_a_checkpoint_that_is_replaced_during_a_backup_is_not_lost(
    home, make_home, monkeypatch, tmp_path, step
):
    saved = "$TIDEMILL_CHECKPOINT/step"
    script = f"cat {saved} && exit; echo 1 >{saved}; {until(tmp_path / 'go')}; echo 22 >{saved}"
    job = home.client.submit(f"{script}; sleep 600", checkpoint_every="1s")

    store, blobs = Home(home.path).store_file, BlobStore(Home(home.path).blobs_dir)
    (first,) = eventually(lambda: checkpoints(store), "a checkpoint", timeout_s=60)

    def replace_it():
        (tmp_path / "go").touch()
        eventually(lambda: first not in checkpoints(store), "the next checkpoint", timeout_s=60)
        for digest in (first, *read_manifest(blobs, first).digests()):
            blobs.path(digest).unlink(missing_ok=True)  # as the controller does a little later

    archive = back_up_around(home, monkeypatch, replace_it, step)
    home.close()
    shutil.rmtree(home.path)
    new = make_home()
    new.cli("restore", archive)
    assert new.client.job(job.id).wait(60).logs() == ("22\n" if step == "copy_store" else "1\n")


@pytest.mark.parametrize("fate", ["deleted", "left in place"])
def test_a_job_that_began_after_the_backup_never_runs_twice_at_once(home, make_home, tmp_path, fate):
    home.configure(ONE_AT_A_TIME)
    home.client.submit(until(tmp_path / "go"))
    pid_file = tmp_path / "pid"
    job = home.client.submit(
        f"if [ -e {pid_file} ]; then ps -o stat= -p $(cat {pid_file}) | grep -v Z; echo again; "
        f"else echo $$ >{pid_file}; echo first; exec sleep 600; fi"
    )
    home.cli("backup", tmp_path / "saved.tar")
    (tmp_path / "go").touch()
    eventually(job.logs, "the second job's start")

    new = make_home()
    assert "--as-copy" in new.cli("restore", tmp_path / "saved.tar", code=2).stderr
    home.kill_controller()
    if fate == "deleted":
        shutil.rmtree(home.path)
    new.cli("restore", tmp_path / "saved.tar")
    assert not is_alive(int(pid_file.read_text()))
    assert new.client.job(job.id).wait(60).logs() == "again\n"


def test_a_store_that_is_put_back_by_hand_runs_its_jobs_with_logs_of_their_own(home, tmp_path):
    home.configure(ONE_AT_A_TIME)
    home.client.submit(until(tmp_path / "go"))
    job = home.client.submit(f"cat {tmp_path}/go")
    home.until(1, "running")
    archive.copy_store(home.path / "state.db", tmp_path / "state.db")
    (tmp_path / "go").write_text("a long first run\n")
    later = home.client.submit("echo later").wait(60)

    home.cli("controller", "stop")
    (tmp_path / "state.db").replace(home.path / "state.db")
    (tmp_path / "go").write_text("second\n")
    assert job.wait(60).logs() == "second\n"
    assert int(home.client.submit("true").id) > int(later.id)


@pytest.mark.parametrize("how", ["cp", "--as-copy"])
def test_a_copy_has_the_history_and_leaves_the_original_alone(home, make_home, tmp_path, how):
    done = home.client.submit("echo said").wait()
    job = home.client.submit(f"echo run >>{tmp_path}/runs; echo up; {until(tmp_path / 'go')}")
    eventually(job.logs, "the job's start")
    copy = make_home()
    if how == "cp":
        shutil.copytree(home.path, copy.path, ignore=shutil.ignore_patterns("*.sock"))
    else:
        home.cli("backup", tmp_path / "saved.tar")
        copy.cli("restore", "--as-copy", tmp_path / "saved.tar")

    assert copy.client.status().home_id != home.client.status().home_id
    assert (copy.client.job(done.id).logs(), copy.client.job(job.id).info().state) == ("said\n", "cancelled")
    (tmp_path / "go").touch()
    assert (job.wait(60).state, (tmp_path / "runs").read_text()) == ("succeeded", "run\n")


def back_up_with_a_running_job(home, tmp_path):
    """Each run of the job says whether the one before it is still alive."""
    pid_file = tmp_path / "pid"
    job = home.client.submit(
        f"trap '' TERM; ps -o stat= -p $(cat {pid_file}) 2>/dev/null | grep -qv Z && echo twice; "
        f"echo $$ >{pid_file}; echo run; exec sleep 600",
        grace="1s",
    )
    eventually(job.logs, "the job's start")
    home.cli("backup", tmp_path / "saved.tar")
    return job.id


def log_of_second_run(home, job_id):
    job = home.client.job(job_id)
    return eventually(lambda: job.info().attempts == 2 and job.logs(), "the second run", timeout_s=60)


def test_a_second_restore_of_one_backup_takes_the_place_of_the_first(home, make_home, tmp_path):
    job_id = back_up_with_a_running_job(home, tmp_path)
    first, second = make_home(), make_home()
    home.kill_controller()
    first.cli("restore", tmp_path / "saved.tar")
    log_of_second_run(first, job_id)

    assert str(first.path) in second.cli("restore", tmp_path / "saved.tar", code=2).stderr
    first.kill_controller()
    assert f"{first.path} is now a copy" in second.cli("restore", tmp_path / "saved.tar").stderr
    assert log_of_second_run(second, job_id) == "run\n"


def test_of_two_restores_the_one_that_is_started_later_is_a_copy(home, make_home, tmp_path):
    job_id = back_up_with_a_running_job(home, tmp_path)
    home_id, homes = home.client.status().home_id, [make_home(), make_home()]
    home.kill_controller()
    for each in homes:
        each.cli("restore", tmp_path / "saved.tar")
    assert [each.client.status().home_id == home_id for each in homes] == [True, False]
    assert homes[1].client.job(job_id).info().state == "cancelled"
    assert log_of_second_run(homes[0], job_id) == "run\n"


def test_a_copy_is_known_for_one_though_the_original_has_moved(home, make_home):
    home_id, copy, moved = home.client.status().home_id, make_home(), make_home()
    home.cli("controller", "stop")
    shutil.copytree(home.path, copy.path, ignore=shutil.ignore_patterns("*.sock"))
    home.path.rename(moved.path)
    assert moved.client.status().home_id == home_id != copy.client.status().home_id


def test_a_home_that_is_put_back_waits_until_the_lost_ones_jobs_have_ended(home, tmp_path):
    job_id = back_up_with_a_running_job(home, tmp_path)
    home.cli("controller", "stop")
    shutil.copytree(home.path, tmp_path / "saved", ignore=shutil.ignore_patterns("*.sock", "local"))
    (agent,) = (each for each in home.processes() if "start" in each.cmdline())
    agent.suspend()  # as slow to notice as on a busy machine
    shutil.rmtree(home.path)
    shutil.copytree(tmp_path / "saved", home.path)
    command = home.start("status")
    with contextlib.suppress(subprocess.TimeoutExpired):
        command.wait(4)
        log_of_second_run(home, job_id)
    agent.resume()
    assert log_of_second_run(home, job_id) == "run\n"


def test_a_controller_does_not_go_on_writing_to_a_store_that_was_replaced(home, tmp_path):
    pid = home.client.status().pid
    archive.copy_store(home.path / "state.db", tmp_path / "state.db")
    (tmp_path / "state.db").replace(home.path / "state.db")
    eventually(lambda: not is_alive(pid), "the controller to exit")


def test_a_home_that_is_copied_back_over_its_live_agent_does_not_hang(home, tmp_path):
    job_id = back_up_with_a_running_job(home, tmp_path)
    home.cli("controller", "stop")
    subprocess.run(["cp", "-a", home.path, tmp_path / "saved"], check=True)
    subprocess.run(["cp", "-af", f"{tmp_path}/saved/.", home.path], check=True)
    assert log_of_second_run(home, job_id) == "run\n"
