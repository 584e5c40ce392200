"""Snapshots on the way out, and outputs on the way back."""

import os
import random

import pytest

from tidemill.client import blobs
from tidemill.client.snapshots import snapshot as snapshot_module
from tidemill.model.errors import InputError


def ran(home, script, **options):
    job = home.client.submit(script, **options).wait(60)
    assert job.state == "succeeded", (job.reason, job.logs())
    return job


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_modes_symlinks_and_odd_names_survive_both_ways(shared_home):
    names = ["a b", "-rf", "new\nline", "é界", "\udcff", "x" * 255]
    for name in names:
        shared_home.write(f"in/{name}", b"same")
    shared_home.write("in/tool", "#!/bin/sh\n").chmod(0o751)
    os.symlink("/nowhere/at/all", "in/dangling")
    os.mkdir("in/empty")
    ran(shared_home, "in/tool && cp -a in out").fetch()
    assert sorted(os.listdir("out")) == sorted([*names, "tool", "dangling", "empty"])
    assert os.stat("out/tool").st_mode & 0o777 == 0o751
    assert os.readlink("out/dangling") == "/nowhere/at/all"


def test_a_resubmit_uploads_only_what_changed(shared_home):
    shared_home.write("big", random.Random(0).randbytes(9 << 20))
    shared_home.write("code.py", "first")
    assert shared_home.json("submit", "--dry-run", "true")["upload_bytes"] == (9 << 20) + 5
    ran(shared_home, "rev code.py | cat - big > copy").fetch()
    assert (shared_home.work / "copy").read_bytes().endswith((shared_home.work / "big").read_bytes())
    shared_home.write("code.py", "a second")
    before = len(shared_home.client.jobs())
    assert "8 B" in shared_home.cli("run", "--dry-run", "true").stdout
    assert len(shared_home.client.jobs()) == before


def test_many_files_travel_in_batches(shared_home, monkeypatch):
    monkeypatch.setattr(blobs, "BATCH_BLOBS", 16)
    for number in range(50):
        shared_home.write(f"in/{number}", f"file {number % 40}")
    ran(shared_home, "cp -r in out").fetch()
    assert contents(shared_home.work / "out") == contents(shared_home.work / "in")


def test_a_file_that_changes_during_the_submit_is_read_again(shared_home, monkeypatch):
    path, missing = shared_home.write("log", "earlier text"), snapshot_module.Snapshot.missing
    edits = ["the later text"]

    def edit_meanwhile(snapshot, connection):
        if edits:
            path.write_text(edits.pop())
        return missing(snapshot, connection)

    monkeypatch.setattr(snapshot_module.Snapshot, "missing", edit_meanwhile)
    assert ran(shared_home, "cat log").logs() == "the later text"


def test_the_job_sees_the_snapshot_less_what_is_ignored(shared_home):
    shared_home.write(".gitignore", "data/\n")
    os.truncate(shared_home.write("data/big"), 50 << 20)
    done = shared_home.cli("run", "ls -A")
    assert done.stdout == ".gitignore\n"
    assert "data/" in done.stderr
    assert ran(shared_home, "ls -A", no_workdir=True).logs() == ""


def test_the_users_home_is_not_sent(shared_home, monkeypatch):
    monkeypatch.setenv("HOME", str(shared_home.work))
    shared_home.write("diary")
    assert ran(shared_home, "ls -A").logs() == ""


def test_output_narrows_and_in_place_runs_in_the_folder(shared_home):
    assert ran(shared_home, "touch a.pt b.tmp", output="*.pt").fetch().written == ["a.pt"]
    assert ran(shared_home, "pwd; touch here", in_place=True).logs() == f"{shared_home.work}\n"
    assert (shared_home.work / "here").exists()


def test_what_the_user_changed_or_made_since_the_submit_is_kept(shared_home):
    for name in ("edited.txt", "untouched.txt"):
        shared_home.write(name, "old")
    job = ran(shared_home, "for f in edited.txt untouched.txt made.txt folder; do printf job > $f; done")
    for name in ("edited.txt", "made.txt", "folder/inside"):
        shared_home.write(name, "mine")
    expected = {
        **dict.fromkeys(["edited.txt", "made.txt", "folder/inside"], "mine"),
        **dict.fromkeys(
            [f"edited.job-{job}.txt", f"made.job-{job}.txt", f"folder.job-{job}", "untouched.txt"], "job"
        ),
    }
    assert f"edited.job-{job}.txt" in shared_home.cli("fetch", job).stderr
    assert contents(shared_home.work) == expected
    assert job.fetch().written == []
    assert contents(shared_home.work) == expected


def test_an_ignored_output_is_replaced_run_after_run_and_nothing_is_lost(shared_home):
    shared_home.write(".gitignore", "*.pt")
    shared_home.write("model.pt", "by hand")
    jobs = []
    for text in ("one", "two"):
        jobs.append(ran(shared_home, f"printf {text} > model.pt"))
        assert not jobs[-1].fetch().conflicts
    assert contents(shared_home.work) == {
        ".gitignore": "*.pt",
        "model.pt": "two",
        f"model.before-{jobs[0]}.pt": "by hand",
    }


def test_jobs_that_ran_side_by_side_keep_both_results(shared_home):
    first, second = ran(shared_home, "printf 1 > out"), ran(shared_home, "printf 2 > out")
    first.fetch()
    assert second.fetch().conflicts == {"out": f"out.job-{second}"}


def test_an_earlier_output_of_the_same_job_is_no_conflict(shared_home):
    job = shared_home.client.submit("printf $TIDEMILL_ATTEMPT > out; false").wait(30)
    job.fetch()
    job.retry()
    job.wait(30).fetch()
    assert contents(shared_home.work) == {"out": "2"}


def test_outputs_stay_inside_the_target_and_out_of_its_repository(shared_home, tmp_path):
    shared_home.write(".git/HEAD", "mine")
    job = ran(shared_home, "mkdir results .git; for f in results/a b .git/HEAD; do printf job > $f; done")
    (tmp_path / "outside").mkdir()
    os.symlink(tmp_path / "outside", "results")
    os.symlink(tmp_path / "outside/b", "b")
    fetched = job.fetch()
    assert sorted(fetched.written) == [f"b.job-{job}", f"results.job-{job}/a"]
    assert not list((tmp_path / "outside").iterdir())
    assert (shared_home.work / ".git/HEAD").read_text() == "mine"


def test_there_is_nothing_to_fetch_before_the_end(shared_home):
    with pytest.raises(InputError, match="still"):
        shared_home.client.submit("sleep 60").fetch()
