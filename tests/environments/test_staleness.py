"""A job runs the code that was submitted, whatever a setup cached and wherever the submitter's paths lead."""

import os
import sys

import pytest

from tests.support.projects import pyproject, run_uv

SHOW = ["python", "-c", "import model; print(model.WORD)"]


@pytest.fixture
def project(index, shared_home):
    return shared_home


def output(job):
    job.wait(80)
    assert job.info().state == "succeeded", job.logs("stderr")
    return job.logs("stdout")


@pytest.mark.parametrize(
    ("setup", "runs"),
    [
        ("pip install -q .", 2),
        ("pip install -q -e .", 1),
        ("ln -s $PWD/src/model $TIDEMILL_ENV/lib/*/site-packages", 1),
        ("cp -r src/model $TIDEMILL_ENV/lib/*/site-packages", 2),
    ],
)
def test_a_setup_never_gives_old_code(project, tmp_path, setup, runs):
    project.write("pyproject.toml", pyproject(backend="setuptools", more='scripts = {say = "model:say"}'))
    setup = f"printf . >>{tmp_path}/runs; {setup}"
    command = "python -c 'import model; model.say()'" + "; say" * ("pip" in setup)
    for word in ("old", "new", "new"):
        project.write("src/model/__init__.py", f"def say(): print({word!r})")
        project.write("notes.md", os.urandom(4).hex())
        assert set(output(project.client.submit(command, setup=setup)).split()) == {word}
    assert len((tmp_path / "runs").read_text()) == runs


def test_in_place_a_setup_that_installs_the_project_follows_an_edit(project):
    project.write("pyproject.toml", pyproject())
    for word in ("old", "new"):
        project.write("src/model/__init__.py", f"WORD = {word!r}")
        assert output(project.client.submit(SHOW, setup="pip install -q .", in_place=True)) == f"{word}\n"


def test_what_a_setup_makes_in_the_working_copy_is_there_for_every_job(project):
    for word, is_run in (("old", True), ("old", False), ("new", True)):
        project.write("source", word)
        job = project.client.submit("cat made", setup="echo making; tr a-z A-Z <source >made")
        assert (output(job), "making" in job.logs("stderr")) == (word.upper(), is_run)
    assert "running the setup again, as source has changed" in job.logs("stderr")


def test_a_failed_setup_brings_back_only_what_it_wrote(project, tmp_path):
    project.write("source", "text")
    job = project.client.submit("true", setup="cat source >setup.log; false").wait(80)
    job.fetch(tmp_path / "fetched")
    assert [path.name for path in (tmp_path / "fetched").iterdir()] == ["setup.log"]


def submit_then_edit(project, command, files, **options):
    """Each file has a WORD, which is "submitted" at the submit and "later" when the job starts."""
    gate = project.work.with_name("gate")
    blocker = project.client.submit(f"until [ -e {gate} ]; do sleep 0.05; done", no_workdir=True)
    for word in ("submitted", "later"):
        for name, text in files.items():
            project.write(name, text.replace("TEXT", word)).chmod(0o755)
        if word == "submitted":
            job = project.client.submit(command, after=blocker.id, **options)
    gate.touch()
    return output(job)


@pytest.mark.parametrize(
    ("backend", "path", "command"),
    [
        ("hatchling", "src/model/__init__.py", SHOW),
        (
            "setuptools",
            "model/__init__.py",
            "cd / && PYTHONPATH=/nowhere python -c 'import model; model.say()'",
        ),
        ("hatchling", "src/model/__init__.py", ["say", "it"]),
    ],
)
def test_an_editable_install_leads_to_the_jobs_copy(project, monkeypatch, backend, path, command):
    text = "WORD = 'TEXT'\ndef say(): print(WORD)"
    project.write("pyproject.toml", pyproject(backend=backend, more='scripts = {say = "model:say"}'))
    project.write(path, text)
    run_uv("venv", "-p", sys.executable, cwd=project.work)
    run_uv("pip", "install", "-e", ".", cwd=project.work)
    monkeypatch.setenv("PATH", f"{project.work}/.venv/bin:{os.environ['PATH']}")
    assert submit_then_edit(project, command, {path: text}) == "submitted\n"


def test_the_submit_names_editable_code_that_it_cannot_send(project):
    project.write("pyproject.toml", pyproject())
    project.write("src/model/__init__.py", "WORD = 'live'")
    inner = project.write("experiments/one.py").parent
    run_uv("venv", "-p", sys.executable, cwd=project.work)
    run_uv("pip", "install", "-e", ".", cwd=project.work)
    env = {"PATH": f"{project.work}/.venv/bin:{os.environ['PATH']}"}
    assert f"Submit from {project.work}." in project.cli("run", "--", *SHOW, cwd=inner, env=env).stderr
    assert "editable" not in project.cli("run", "--", *SHOW, env=env).stderr


def test_a_frozen_copy_of_the_project_itself_is_not_installed(project):
    project.write("pyproject.toml", pyproject(name="leaf"))
    project.write("requirements.txt", "leaf==1.0")
    project.write("src/leaf/__init__.py", "__version__ = 'mine'")
    job = project.client.submit(["python", "-c", "import leaf; print(leaf.__version__)"], environment="auto")
    assert (output(job), "leaf==1.0" in job.logs("stderr")) == ("mine\n", False)


def test_search_paths_lead_to_the_jobs_copy_and_still_find_what_git_ignores(project, monkeypatch, tmp_path):
    (tmp_path / "link").symlink_to(project.work)
    monkeypatch.setenv("PATH", f"{project.work}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}:{tmp_path}/link/src")
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{project.work}/lib")
    project.write(".gitignore", "built*\n")
    project.write("bin/built-tool", "#!/bin/sh\necho built").chmod(0o755)
    project.write("src/model/built.py", "")
    files = {
        "bin/tool": "#!/bin/sh\necho TEXT",
        "src/model/__init__.py": "from model import built; print('TEXT')",
        "lib/word": "TEXT\n",
    }
    command = "tool; python -c 'import model'; cat ${LD_LIBRARY_PATH%%:*}/word; built-tool"
    assert submit_then_edit(project, command, files).split() == ["submitted"] * 3 + ["built"]


def test_a_pool_with_no_default_builds_nothing(project):
    project.write("requirements.txt", "no-such-package")
    done = project.cli("run", "--", "python", "-c", "import sys; print(sys.executable)")
    assert (done.stdout, "environment" in done.stderr) == (
        f"{os.path.dirname(sys.executable)}/python\n",
        False,
    )


def test_a_strict_editable_install_leads_to_the_jobs_copy(project, monkeypatch):
    project.write("pyproject.toml", pyproject(backend="setuptools"))
    project.write(".gitignore", "build")
    project.write("src/model/__init__.py", "")
    run_uv("venv", "-p", sys.executable, cwd=project.work)
    run_uv("pip", "install", "-e", ".", "-C", "editable_mode=strict", cwd=project.work)
    monkeypatch.setenv("PATH", f"{project.work}/.venv/bin:{os.environ['PATH']}")
    assert submit_then_edit(project, SHOW, {"src/model/__init__.py": "WORD = 'TEXT'"}) == "submitted\n"


def test_the_submit_names_an_editable_library_elsewhere_if_the_job_imports_it(project, monkeypatch):
    library = project.write("../library/pyproject.toml", pyproject(name="library")).parent
    project.write("../library/library.py", "")
    run_uv("venv", "-p", sys.executable, cwd=project.work)
    run_uv("pip", "install", "-e", library, cwd=project.work)
    monkeypatch.setitem(project.env, "PATH", f"{project.work}/.venv/bin:{os.environ['PATH']}")
    for module in ("json", "library"):
        project.write("train.py", f"import os, {module}")
        assert ("sees later edits" in project.cli("run", "python", "train.py").stderr) == (
            module == "library"
        )
