"""What is sent, and what the submit says where a job's files will differ from those at the prompt."""

import os
import shutil
import subprocess

import pytest

from tests.support import require
from tidemill.client.snapshots.notes import notes_for, notes_for_all
from tidemill.client.snapshots.snapshot import take_snapshot
from tidemill.config.home import Home
from tidemill.config.jobs.parsing import parse_options


def snapshot(home, folder="."):
    return take_snapshot(home.work / folder, Home(home.path))


def sent(home, folder="."):
    return set(snapshot(home, folder).manifest.by_path)


def notes(home, command="true", **options):
    return "\n".join(notes_for(snapshot(home), parse_options(command, options).spec))


def track(*paths, folder="."):
    require(shutil.which("git"), "needs git")
    subprocess.run(["git", "init", "-q", folder], check=True)
    subprocess.run(["git", "-C", folder, "add", "--force", "--", *paths], check=True)


def test_all_that_git_tracks_is_sent_unless_tidemillignore_lists_it(home):
    home.write(".gitignore", "*.json\nbuild/\n")
    tracked = ["settings.json", "é \n.json", "build/deep/kept.txt", "private.json"]
    for path in (*tracked, "scores.json", "build/deep/made.txt"):
        home.write(path)
    track(*tracked)
    home.write(".tidemillignore", "private.json")
    assert sent(home) == {".gitignore", ".tidemillignore", "build", "build/deep", *tracked[:3]}
    assert "git ignores them: scores.json, build/deep/made.txt." in notes(home)


def test_tracked_files_are_found_from_a_subfolder_and_in_a_nested_repository(home):
    home.write(".gitignore", "*.json")
    for path in ("app/a.json", "app/b.json", "app/lib/c.json", "app/lib/d.json"):
        home.write(path)
    track("app/a.json")
    track("c.json", folder="app/lib")
    assert sent(home, "app") == {"a.json", "lib", "lib/c.json"}


def test_a_repository_that_git_cannot_read_is_named(home):
    home.write(".git/HEAD", "damaged")
    home.write(".gitignore", "*.json")
    home.write("settings.json")
    assert "git could not say which ignored files it tracks" in notes(home)


def test_an_ordinary_project_gets_no_note(home):
    home.write(".gitignore", "__pycache__/\n.venv/\n*.egg-info\n.pytest_cache\nlogs/")
    for path in ("a.py", "__pycache__/a.pyc", ".venv/pyvenv.cfg", "a.egg-info/x", ".pytest_cache/x"):
        home.write(path)
    home.write(".ruff_cache/.gitignore", "*")
    home.write(".ruff_cache/CACHEDIR.TAG")
    os.mkdir("logs")
    os.symlink("a.py", "b.py")
    assert notes(home, "python a.py > logs/out") == ""
    assert "logs" in sent(home)


@pytest.mark.parametrize("path", ["data/rows.csv", "odd [1]*.bin", "deep/access.log"])
def test_the_line_that_a_note_suggests_sends_the_file_or_silences_the_note(home, path):
    home.write(".gitignore", "data/\n*.bin\n*.log")
    home.write(path, "small")
    line = notes(home).split("`")[1]
    home.write(".tidemillignore", line)
    assert (path in sent(home), notes(home)) == (True, "")
    home.write(".tidemillignore", line.removeprefix("!"))
    assert (path in sent(home), notes(home)) == (False, "")


def test_part_of_an_ignored_folder_can_be_sent(home):
    home.write(".gitignore", "data/")
    home.write(".tidemillignore", "!data/small/*.csv\n!/data/labels")
    for path in ("data/small/a.csv", "data/small/a.bin", "data/large/a.csv", "data/labels", "data2/a"):
        home.write(path)
    assert {path for path in sent(home) if "data/" in path} == {
        "data/small",
        "data/small/a.csv",
        "data/labels",
    }


def test_an_ignored_dotenv_stays_and_the_note_names_the_option(home):
    home.write(".gitignore", ".env")
    home.write(".env", "TOKEN=hush")
    assert ".env" not in sent(home)
    assert "`--env-file .env`" in notes(home)
    assert notes(home, env_file=".env") == ""


def test_a_dotenv_stays_though_the_ignored_folder_that_holds_it_is_sent(home):
    home.write(".gitignore", "scratch/")
    for path in ("scratch/try.py", "scratch/.env", "scratch/deep/keys.env"):
        home.write(path)
    track(".gitignore")
    assert sent(home, "scratch") == {"try.py", "deep"}
    home.write(".tidemillignore", "!scratch/")
    assert {path for path in sent(home) if "/" in path} == {"scratch/try.py", "scratch/deep"}
    assert "`--env-file scratch/.env`" in notes(home)
    home.write(".tidemillignore", "!scratch/\n!scratch/.env")
    assert "scratch/.env" in sent(home)


def test_a_file_of_secrets_stays_unless_git_tracks_it_or_it_is_asked_for(home):
    for name in ("loose", "tracked", "asked"):
        home.write(name, "TOKEN=hush")
    track("tracked")
    home.write(".tidemillignore", "!asked")
    job = parse_options(". ./loose", {"env_file": ["loose", "tracked", "asked"]})
    taken = take_snapshot(home.work, Home(home.path), job.secret_files)
    assert set(taken.manifest.by_path) == {".tidemillignore", "tracked", "asked"}
    [note] = notes_for(taken, job.spec)
    assert "names loose, which is not sent" in note


def test_one_suggested_line_sends_all_the_files_of_a_kind(home):
    home.write(".gitignore", "*.csv")
    for number in range(20):
        home.write(f"data/{number}.csv")
    home.write(".tidemillignore", notes(home).split("`")[1])
    assert (len([path for path in sent(home) if path.endswith(".csv")]), notes(home)) == (20, "")


def test_a_variable_that_names_the_workdir_is_noted(home, monkeypatch):
    assert "job's copy: OUT." in notes(home, env={"OUT": str(home.work / "results")})
    assert notes(home, env={"OUT": "results", "DATA": f"{home.work}-data"}) == ""
    home.write(".venv/pyvenv.cfg")
    home.write("train.py", "os.environ['CONFIG'], os.environ['TOOLS'], os.environ['PYTHONPATH']")
    for name, path in {"CONFIG": "a.yaml", "UNREAD": "b", "TOOLS": ".venv/bin", "PYTHONPATH": "src"}.items():
        monkeypatch.setenv(name, str(home.work / path))
    assert "job's copy: CONFIG." in notes(home)


def test_it_is_said_when_no_commit_can_be_recorded(home, monkeypatch):
    track(home.write("a.py"))
    assert notes(home) == ""
    monkeypatch.setenv("PATH", str(home.work))
    assert "commit is not recorded" in notes(home)


def test_defaults_of_a_folder_above_the_workdir_are_said_not_to_apply(home):
    def said():
        return notes_for(
            snapshot(home, "experiments"), parse_options("true", {"workdir": "experiments"}).spec
        )

    home.write("pyproject.toml", "[tool.tidemill]\ngpus = 1")
    home.write("experiments/a.py")
    track("pyproject.toml")
    assert notes(home) == ""
    assert "pyproject.toml do not apply" in said()[0]
    home.write("experiments/tidemill.toml", "")
    assert said() == []


def test_an_unrelated_secret_does_not_hide_the_dotenv_note(home, monkeypatch):
    home.write(".gitignore", ".env")
    home.write(".env", "TOKEN=hush")
    monkeypatch.setenv("OTHER", "1")
    assert "`--env-file .env`" in notes(home, secret="OTHER")


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("python a.py --rows=big/rows.csv", "names big/, which is not sent: it is listed"),
        ([".venv/bin/python"], "names .venv/, which is not sent: a virtual environment"),
        ("cat ../other.txt", "names ../other.txt, outside the folder"),
        ("cat {work}/a.py", "a.py, which is this machine's"),
    ],
)
def test_a_command_that_names_what_the_job_lacks(home, command, said):
    home.write(".tidemillignore", "big/")
    for path in ("a.py", "big/rows.csv", ".venv/pyvenv.cfg", ".venv/bin/python"):
        home.write(path)
    assert notes(home) == ""
    assert said in notes(home, command.format(work=home.work) if isinstance(command, str) else command)


def test_links_keep_their_meaning_or_are_named(home):
    (home.work.parent / "datasets").mkdir()
    home.write(".tidemillignore", "big/")
    home.write("big/rows.csv")
    targets = {
        "data": "../datasets",
        "absolute": str(home.write("a.py")),
        "round": "../work/a.py",
        "rows": "big/rows.csv",
        "broken": "nothing",
    }
    for link, target in targets.items():
        os.symlink(target, link)
    outside = str(home.work.parent / "datasets")
    assert {path: link.target for path, link in snapshot(home).links.items()} == {
        **targets,
        "data": outside,
        "absolute": "a.py",
        "round": "a.py",
    }
    outward, unsent = notes(home).splitlines()
    assert f": data -> {outside}. To send the files" in outward
    assert ": rows -> big/rows.csv. To send it, add a line such as `!big/`" in unsent
    assert "--checkpoint data/model.pt lies behind" in notes(home, checkpoint="data/model.pt")


def test_hard_links_pipes_and_modes_that_cannot_travel_are_named(home):
    os.link(home.write("a"), "b")
    os.mkfifo("pipe")
    home.write("tool").chmod(0o4755)
    os.mkdir("sealed", 0o555)
    links, pipes, modes = notes(home).splitlines()
    assert "separate files in the job: a and b." in links
    assert "devices: pipe." in pipes
    assert "read-only: sealed, tool." in modes


def test_it_is_said_whether_a_job_starts_from_an_earlier_checkpoint(home):
    assert notes(home, checkpoint="checkpoints") == ""
    home.write("checkpoints/last.pt", "weights")
    assert "starts with your present checkpoints" in notes(home, checkpoint="checkpoints")
    home.write(".gitignore", "checkpoints/")
    [note] = notes(home, checkpoint="checkpoints").splitlines()
    assert "starts without your checkpoints/" in note


def test_jobs_of_one_folder_share_their_notes(home):
    os.mkfifo("pipe")
    taken, spec = snapshot(home), parse_options("true", {}).spec
    assert len(notes_for_all([(taken, spec)] * 3)) == 1
