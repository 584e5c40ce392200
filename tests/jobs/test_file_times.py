"""Times, deletions and empty folders are the same in a job, and in what comes back, as at the prompt."""

import os
import shutil
import subprocess
import time

import pytest

from tests.jobs.test_files import ran
from tests.support import require

DAY_S = 86_400


@pytest.fixture
def project(shared_home):
    require(shutil.which("make"), "needs make")
    shared_home.write("Makefile", b"a: m\n\t@cp m a; echo a\nm: z\n\t@cp z m; echo m\n")
    shared_home.write("z", "first")
    return shared_home


def is_up_to_date():
    return subprocess.run(["make", "--question"]).returncode == 0


def test_make_rebuilds_just_what_it_would_at_the_prompt(project):
    subprocess.run(["make"], check=True)
    assert ran(project, "make --question").fetch().written == []
    project.write("z", "second")
    assert project.cli("run", "make").stdout == "m\na\n"
    assert (project.work / "a").read_text() == "second"
    assert is_up_to_date()


def test_a_target_that_was_rebuilt_to_the_same_content_is_up_to_date(project):
    subprocess.run(["make"], check=True)
    for name in ("a", "m"):
        os.utime(name, (0, 0))
    assert ran(project, "make").fetch().unchanged == ["a", "m"]
    assert is_up_to_date()


def test_a_result_does_not_pass_for_one_of_an_input_that_was_edited_meanwhile(project, tmp_path):
    job = project.client.submit(f"until [ -e {tmp_path}/go ]; do sleep 0.02; done; make")
    project.write("z", "second")
    (tmp_path / "go").touch()
    job.wait(60).fetch()
    assert (project.work / "a").read_text() == "first"
    assert not is_up_to_date()
    assert ran(project, "make -s; cat a", after=job.id).logs() == "m\na\nsecond"


def test_an_input_from_a_clock_that_is_ahead_is_built_once(project):
    os.utime("z", (time.time() + DAY_S,) * 2)
    assert ran(project, "make && make --question").logs() == "m\na\n"


def test_files_folders_and_links_keep_their_times_both_ways(shared_home):
    shared_home.write("in/file")
    os.mkdir("in/empty")
    os.symlink("file", "in/link")
    times = {name: 10**18 + number for number, name in enumerate(["file", "empty", "link", "."])}
    for name, time_ns in times.items():
        os.utime(f"in/{name}", ns=(time_ns, time_ns), follow_symlinks=False)
    ran(shared_home, "cp -a in out").fetch()
    assert {name: os.lstat(f"out/{name}").st_mtime_ns for name in times} == times


def test_a_touch_and_a_chmod_come_back(shared_home):
    os.utime(shared_home.write("stamp"), (0, 0))
    shared_home.write("tool").chmod(0o644)
    ran(shared_home, "touch stamp; chmod 755 tool").fetch()
    assert os.stat("stamp").st_mtime > DAY_S
    assert os.stat("tool").st_mode & 0o777 == 0o755


def test_a_deletion_reaches_later_jobs_and_is_named_but_not_made_here(shared_home):
    shared_home.write("old/stale")
    shared_home.write("draft")
    done = shared_home.cli("run", "--name", "tidy", "rm -r old; mv draft final")
    assert "deleted or renamed these, and a fetch deletes nothing: draft, old/stale" in done.stderr
    assert sorted(os.listdir()) == ["draft", "final", "old"]
    assert ran(shared_home, "ls", after="tidy").logs() == "final\n"


def test_notes_come_at_the_submit_and_leave_stdout_alone(shared_home, caplog):
    shared_home.write(".gitignore", "data/")
    shared_home.write("data/rows.csv", "1")
    for command in (["run"], ["submit", "--json"], ["submit", "--dry-run"]):
        done = shared_home.cli(*command, "true")
        assert ("`!data/`" in done.stderr, "data/" in done.stdout) == (True, False)
    ran(shared_home, "true")
    assert "`!data/`" in caplog.text
