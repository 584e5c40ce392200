"""Each source of an environment, on a local pool."""

import hashlib
import json
import re
import sys

import pytest

from tests.support import eventually
from tests.support.package_index import PackageIndex, make_wheel
from tests.support.projects import pyproject, run_uv
from tidemill.model.errors import InputError

CONFIG = """
pools:
  here: {provider: local, cpus: 4, memory: 8GiB, max_nodes: 1, environment: auto}
"""
SHOW = "import leaf; print(leaf.__version__)"
SCRIPT = f'# /// script\n# dependencies = ["leaf==1.0"]\n# ///\n{SHOW}\n'
POETRY = """
[tool.poetry]
name = "model"
version = "1.0"
[tool.poetry.dependencies]
python = "^3.9"
branch = "^1.0"
[build-system]
requires = ["poetry-core"]
build-backend = "poetry.core.masonry.api"
"""
POETRY_LOCK = """
package = [
    {name = "branch", version = "1.0"},
    {name = "leaf", version = "1.0", markers = 'python_version >= "3.9"'},
    {name = "leaf", version = "2.0", markers = 'python_version < "3.9"'},
]
"""


@pytest.fixture
def project(index, shared_home):
    shared_home.write("show.py", SHOW)
    return shared_home


def run(project, *words, **settings):
    return project.cli("run", *(words or ("python", "show.py")), **settings)


def test_requirements_are_built_once_and_follow_every_file_that_they_include(project, index):
    project.write("requirements.txt", "-r needs/base.txt\n")
    project.write("needs/base.txt", "branch  # brings leaf\n-c ../pins.txt\n")
    project.write("pins.txt", "leaf<2\n")
    first = run(project)
    assert first.stdout == "1.0\n"
    assert "environment: requirements.txt, with Python 3." in first.stderr

    index.requests.clear()
    project.write("show.py", f"{SHOW}; print('edited')")
    second = run(project)
    assert (second.stdout, index.requests) == ("1.0\nedited\n", [])
    assert "building" in first.stderr and "building" not in second.stderr

    project.write("pins.txt", "leaf<3\n")
    assert run(project).stdout == "2.0\nedited\n"
    assert sorted(path.name for path in project.work.iterdir()) == [
        "needs",
        "pins.txt",
        "requirements.txt",
        "show.py",
    ]


@pytest.mark.parametrize("backend", ["hatchling", "setuptools"])
def test_the_project_is_never_cached(project, index, backend):
    project.write("pyproject.toml", pyproject("leaf", backend=backend, more='scripts = {fit = "model:fit"}'))
    project.write("src/model/__init__.py", "def fit(): print('old')")
    run_uv("lock", cwd=project.work)
    first = run(project, "--", "fit", "now")
    assert (first.stdout, "environment: uv.lock" in first.stderr) == ("old\n", True)

    index.requests.clear()
    project.write("src/model/__init__.py", "def fit(): print('new')")
    assert run(project, "--", "fit", "now").stdout == "new\n"
    assert index.requests == []
    assert not list(project.work.rglob("*.egg-info"))


def test_a_stale_uv_lock_is_followed_as_far_as_it_fits_and_left_as_it_is(project):
    project.write("pyproject.toml", pyproject("leaf<2", backend=""))
    run_uv("lock", cwd=project.work)
    locked = (project.work / "uv.lock").read_bytes()
    project.write("pyproject.toml", pyproject("leaf", "other", backend=""))
    done = run(project, "python", "-c", f"import other; {SHOW}")
    assert (done.stdout, "uv.lock is out of date" in done.stderr) == ("1.0\n", True)
    assert (project.work / "uv.lock").read_bytes() == locked
    assert "needs to be updated" in run(project, "--", "uv", "run", "--locked", "show.py", code=2).stderr


def test_a_script_block_comes_first_and_a_named_file_before_that(project):
    project.write("requirements.txt", "leaf==2.0")
    project.write("show.py", SCRIPT)
    done = run(project)
    assert (done.stdout, "the script block of show.py" in done.stderr) == ("1.0\n", True)
    assert run(project, "--environment", "requirements.txt", "python", "show.py").stdout == "2.0\n"
    project.write("show.py", SCRIPT.replace("==1.0", ">1"))
    assert run(project, "--", "uv", "run", "show.py").stdout == "2.0\n"
    assert (
        "No module named 'leaf'" in run(project, "--environment", "none", "python", "show.py", code=1).stderr
    )


def test_a_lock_is_held_against_the_index_that_it_was_made_with(project):
    project.write("pyproject.toml", pyproject("leaf"))
    project.write("src/model/__init__.py")
    run_uv("lock", cwd=project.work)
    done = run(project, env={"UV_DEFAULT_INDEX": None, "PIP_INDEX_URL": None})
    assert (done.stdout, "out of date" in done.stderr) == ("2.0\n", False)


def test_a_scripts_own_lock_counts(project):
    project.write("show.py", SCRIPT)
    run_uv("lock", "--script", "show.py", cwd=project.work)
    project.write("show.py", SCRIPT.replace("==1.0", ""))
    done = run(project)
    assert (done.stdout, "show.py.lock is out of date" in done.stderr) == ("1.0\n", True)


def test_hashes_and_pips_constraints_count(project, wheels):
    digest = hashlib.sha256((wheels / "leaf-1.0-py3-none-any.whl").read_bytes()).hexdigest()
    project.write("requirements.txt", f"leaf \\\n  --hash=sha256:{digest}")
    assert "no file of leaf has a hash" in run(project, code=2).stderr
    assert run(project, env={"PIP_CONSTRAINT": project.write("../pins", "leaf<2")}).stdout == "1.0\n"


def test_pylock_is_taken_as_it_is(project):
    project.write("requirements.txt", "leaf==1.0")
    run_uv("pip", "compile", "requirements.txt", "-o", "pylock.toml", cwd=project.work)
    project.write("requirements.txt", "leaf==2.0")
    done = run(project)
    assert (done.stdout, "environment: pylock.toml" in done.stderr) == ("1.0\n", True)


def test_poetry_with_and_without_its_lock(project):
    project.write("pyproject.toml", POETRY)
    project.write("src/model/__init__.py", SHOW)
    assert run(project, "python", "-c", "import model").stdout == "2.0\n"
    project.write("poetry.lock", POETRY_LOCK)
    done = run(project, "--", "poetry", "run", "python", "-c", "import model")
    assert (done.stdout, "environment: poetry.lock" in done.stderr) == ("1.0\n", True)
    assert "does not cover" not in done.stderr
    assert run(project, "cd src && poetry run python -c 'import model'").stdout == "1.0\n"


@pytest.mark.parametrize("is_locked", [False, True])
def test_uv_run_chooses_extras_and_groups(project, is_locked):
    more = 'optional-dependencies = {plots = ["other"]}\n[dependency-groups]\ndev = ["leaf==1.0"]'
    project.write("pyproject.toml", pyproject(backend="", more=more))
    project.write(
        "has.py", "from importlib.util import find_spec as f; print(*filter(f, ['leaf', 'other', 'branch']))"
    )
    if is_locked:
        run_uv("lock", cwd=project.work)
    assert run(project, "--", "uv", "run", "--with", "branch", "has.py").stdout == "leaf branch\n"
    assert run(project, "true && uv run --no-dev --extra plots python has.py").stdout == "other\n"
    assert not (project.work / ".venv").exists()


def test_a_project_beside_the_workdir_and_a_wheel_within_it_follow_their_edits(project):
    project.write("requirements.txt", "-e ../library\n./wheels/mine-1.0-py3-none-any.whl\n")
    project.write("../library/pyproject.toml", pyproject(name="library"))
    for number in (1, 2):
        project.write("../library/library.py", f"print('library', {number})")
        make_wheel(project.work / "wheels", "mine", files={"mine.py": f"print('wheel', {number})"})
        done = run(project, "python", "-c", "import library, mine")
        assert done.stdout == f"library {number}\nwheel {number}\n"


def test_needs_that_setup_py_reads_from_any_file_are_followed(project):
    project.write("setup.py", "import setuptools; setuptools.setup(name='model', version='1', py_modules=[],"
                  " install_requires=[open('needs').read()])")  # fmt: skip
    for version in ("1.0", "2.0"):
        project.write("needs", f"leaf=={version}")
        assert run(project).stdout == f"{version}\n"
    assert not list(project.work.glob("*.egg-info"))


def test_a_setup_runs_after_it_and_can_import_the_project(project):
    project.write("pyproject.toml", pyproject("leaf"))
    setup = "pip install -q other && python -c 'import model; print(model.WORD)' > $TIDEMILL_ENV/word"
    for word in ("old", "new"):
        project.write("src/model/__init__.py", f"import leaf; WORD = {word!r}")
        done = run(project, "--setup", setup, "python -c 'import other' && cat $TIDEMILL_ENV/word")
        assert done.stdout == f"{word}\n"


def test_what_a_job_installs_does_not_reach_the_next(project):
    project.write("requirements.txt", "leaf")
    run(project, "uv pip install -q other && python -c 'import other'")
    assert "leaf==2.0" in run(project, "--", "python", "-m", "pip", "freeze").stdout
    assert "No module named 'other'" in run(project, "python", "-c", "import other", code=1).stderr


def test_an_arrays_members_share_one_build(project):
    project.write("requirements.txt", "leaf==1.0\nother\nbranch")
    job = project.client.submit(["python", "show.py"], array=4)
    job.wait(timeout=80)
    logs = [project.cli("logs", f"{job.id}.{member}") for member in range(4)]
    assert [log.stdout for log in logs] == ["1.0\n"] * 4
    assert sum("building the environment" in log.stderr for log in logs) == 1
    assert run(project, "--in-place", "python", "show.py").stdout == "1.0\n"


def test_a_session_in_a_running_job_has_it(project):
    project.write("requirements.txt", "leaf==1.0")
    job = project.submit("echo ready; sleep 600")
    eventually(lambda: project.client.job(job).logs("stdout"), "the job's first line")
    assert project.cli("ssh", job, "--", "python", "show.py").stdout == "1.0\n"


def test_an_index_login_is_a_secret(project, index, monkeypatch):
    index.credentials = ("me", "p@ss-4711")
    monkeypatch.delenv("UV_DEFAULT_INDEX")
    monkeypatch.delenv("PIP_INDEX_URL")
    project.write("requirements.txt", f"--index-url {index.index_url.replace('//', '//me:${TOKEN}@')}\nleaf")
    env = {"TOKEN": "p%40ss-4711", "UV_NO_CACHE": "1"}
    done = run(project, "--json", "env | grep -v ^TOKEN= ; python show.py", env=env)
    assert "\n2.0\n" in done.stderr and json.loads(done.stdout)["state"] == "succeeded"
    assert "ss-4711" not in done.stdout + done.stderr
    stored = [path for path in project.path.rglob("*") if path.is_file() and not path.is_symlink()]
    assert [path for path in stored if b"ss-4711" in path.read_bytes()] == []
    refused = run(project, env={**env, "TOKEN": "wrong-0815"}, code=2)
    assert "401" in refused.stderr and "0815" not in refused.stderr


def test_a_failed_build_leaves_nothing_and_the_next_starts_afresh(project, tmp_path):
    project.write("requirements.txt", "leaf")
    setup = f"test ! -e $TIDEMILL_ENV/half && touch $TIDEMILL_ENV/half && test -e {tmp_path}/mended"
    failed = run(project, "--json", "--setup", setup, "python", "show.py", code=None)
    assert "setup failed" in json.loads(failed.stdout)["reason"]
    assert "show.py" not in failed.stderr
    (tmp_path / "mended").touch()
    assert run(project, "--setup", setup, "python", "show.py").stdout == "2.0\n"
    assert len(list(project.path.rglob("half"))) == 1


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("requirements.txt", "branch\nleaf==3", "there is no version of leaf==3"),
        (
            "requirements.txt",
            "leaf\n-r missing.txt",
            "requirements.txt, line 2: there is no file missing.txt",
        ),
        (
            "requirements.txt",
            "leaf=1.0=py_0",
            "requirements.txt, line 1: 'leaf=1.0=py_0' is not a requirement",
        ),
        ("requirements.txt", "-r requirements.txt", "includes itself"),
        ("requirements.txt", "-i https://${NOT_SET}/simple", "NOT_SET is not set"),
        ("pylock.toml", "packages = 3", "not a pylock.toml"),
        ("uv.lock", "version = 1", "needs the pyproject.toml"),
        ("environment.yml", "name: only", "list of `dependencies`"),
        ("environment.yml", "dependencies: []\nvariables: A=b", "`NAME: value`"),
        ("show.py", SCRIPT.replace("///\n", "/// \n"), "ends in a space"),
        ("pyproject.toml", pyproject(more='requires-python = "<3"'), "requires Python <3"),
    ],
)
def test_what_cannot_be_resolved_is_refused_at_submit(project, name, content, reason):
    project.write(name, content)
    before = len(project.client.jobs())
    with pytest.raises(InputError, match=re.escape(reason)):
        project.client.submit(["python", "show.py"])
    assert len(project.client.jobs()) == before


def test_python_is_the_submitters(project):
    project.write("requirements.txt", "")
    done = run(project, "python", "-c", "import sys; print(sys.version, sys.prefix != sys.base_prefix)")
    assert done.stdout == f"{sys.version} True\n"


def test_poetry_takes_a_package_from_the_place_that_is_named_for_it(project, tmp_path, monkeypatch):
    project.write("../branch/pyproject.toml", pyproject(name="branch"))
    project.write("../branch/branch.py", "__version__ = 'mine'")
    monkeypatch.setenv("POETRY_HTTP_BASIC_LAB_USERNAME", "me")
    monkeypatch.setenv("POETRY_HTTP_BASIC_LAB_PASSWORD", "word-4711")
    with PackageIndex() as lab:
        lab.credentials = ("me", "word-4711")
        lab.add(make_wheel(tmp_path, "leaf", "1.5"), make_wheel(tmp_path, "other", "7.0"))
        poetry = f"""
        [tool.poetry]
        package-mode = false
        source = [{{name = "lab", url = "{lab.index_url}", priority = "explicit"}}]
        dependencies = {{branch = {{path = "../branch"}}, leaf = {{source = "lab"}}}}
        """
        project.write("pyproject.toml", pyproject("branch", "leaf", "other", backend="", more=poetry))
        show = "import branch, leaf, other; print(branch.__version__, leaf.__version__, other.__version__)"
        assert run(project, "python", "-c", show).stdout == "mine 1.5 1.0\n"


def test_uv_run_is_followed_to_another_project_or_index_or_else_refused(project, tmp_path):
    project.write("pyproject.toml", pyproject("leaf", backend=""))
    project.write("old/pyproject.toml", pyproject("leaf==1.0", backend=""))
    assert run(project, "--", "uv", "run", "--project", "old", "show.py").stdout == "1.0\n"
    assert run(project, "cd old && uv run ../show.py").stdout == "1.0\n"
    with PackageIndex() as lab:
        lab.add(make_wheel(tmp_path, "leaf", "1.5"))
        assert run(project, "--", "uv", "run", "--index", lab.index_url, "show.py").stdout == "1.5\n"
    with pytest.raises(InputError, match="`uv run --resolution` would have no effect"):
        project.client.submit(["uv", "run", "--resolution", "lowest", "show.py"])


def test_an_extra_index_that_refuses_the_login_is_named(project):
    with PackageIndex() as lab:
        lab.credentials = ("me", "right")
        project.write(
            "requirements.txt", f"--extra-index-url {lab.index_url.replace('//', '//me:wrong@')}\nmine"
        )
        with pytest.raises(InputError, match=f"{lab.index_url}.*401 Unauthorized"):
            project.client.submit("true")


def test_a_lock_that_cannot_be_followed_is_refused_at_submit(project):
    wheel = make_wheel(project.work, "mine")
    project.write("pyproject.toml", "[tool.uv.workspace]\nmembers = ['member']")
    source = f"[tool.uv.sources]\nmine = {{path = '../{wheel.name}'}}"
    project.write("member/pyproject.toml", pyproject("mine", backend="", more=source))
    run_uv("lock", cwd=project.work)
    make_wheel(project.work, "mine", files={"mine.py": "rebuilt = True"})
    with pytest.raises(InputError, match="has changed since it was locked"):
        project.client.submit("true")
    project.write("member/pyproject.toml", pyproject("leaf", backend=""))
    with pytest.raises(InputError, match="Run `uv lock`"):
        project.client.submit("true")
