"""A cached build is not reused after a change that no access time in the working copy shows."""

import os
import py_compile
import sys

import pytest

from tests.environments.test_staleness import output
from tests.support.package_index import make_wheel
from tests.support.projects import pyproject

PACKAGES = "$TIDEMILL_ENV/lib/*/site-packages"
WORDS = ("old", "new")
SETUP_PY = """
import os, sys, setuptools
sys.path.insert(0, ".")
import model
open("model/built.py", "w").write("WORD = %r" % os.environ.get("FLAVOUR"))
setuptools.setup(name="model", version="1", packages=["model"])
"""


@pytest.fixture
def project(index, shared_home, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    return shared_home


@pytest.mark.parametrize("setup", ["echo $WORD >made", "sh prepare.sh", "python prepare.py"])
def test_a_setup_follows_the_variables_that_it_uses_and_no_others(project, setup):
    project.write("prepare.sh", 'echo "${WORD}" >made')
    project.write("prepare.py", "import os; print(os.environ['WORD'], file=open('made', 'w'))")
    for seed, (word, is_run) in enumerate([("old", True), ("old", False), ("new", True)]):
        env = {"WORD": word, "SEED": str(seed)}
        job = project.client.submit("cat made", setup=f"echo making $TIDEMILL_JOB_ID; {setup}", env=env)
        assert (output(job), "making" in job.logs("stderr")) == (f"{word}\n", is_run)
    assert "as $WORD has changed" in job.logs("stderr")


@pytest.mark.parametrize(
    "place", ["{outside}/library", "--reinstall -f {outside}/wheels library", "-f . library"]
)
def test_a_setup_follows_packages_that_it_finds_on_the_disk(project, tmp_path, place):
    project.write(tmp_path / "library/pyproject.toml", pyproject(name="library"))
    setup = f"echo making >>{tmp_path}/log.txt; uv pip install --no-cache {place.format(outside=tmp_path)}"
    for version, word in enumerate(WORDS):
        module = project.write(tmp_path / "library/library.py", f"print({word!r})")
        os.utime(module, (0, 0))
        make_wheel(tmp_path / "wheels", "library", files={module.name: module.read_text()})
        make_wheel(project.work, "library", str(version), files={module.name: module.read_text()})
        for _ in range(2):
            assert output(project.client.submit("python -m library", setup=setup)) == f"{word}\n"
    assert (tmp_path / "log.txt").read_text().split() == ["making"] * 2


def test_a_setup_follows_a_file_that_it_only_looked_for(project):
    setup = "if [ -f word ]; then cat word; else echo none; fi >made"
    assert output(project.client.submit("cat made", setup=setup)) == "none\n"
    project.write("word", "some")
    assert output(project.client.submit("cat made", setup=setup)) == "some"


def test_make_runs_again_for_a_source_that_it_only_took_the_time_of(project):
    project.write("Makefile", "made: source\n\tcp source made\n")
    os.utime(project.write("made", "old"), (2e8, 2e8))
    for word, modified_s in (("old", 1e8), ("new", 3e8)):
        os.utime(project.write("source", word), (modified_s, modified_s))
        assert output(project.client.submit("cat made", setup="make")) == word


def test_a_setup_follows_a_project_beside_the_workdir(project):
    project.write("requirements.txt", "-e ../library")
    project.write("../library/pyproject.toml", pyproject(name="library"))
    for word in WORDS:
        project.write("../library/library.py", f"print({word!r})")
        job = project.client.submit("cat made", setup="python -m library >made", environment="auto")
        assert output(job) == f"{word}\n"


def test_a_setup_follows_what_the_projects_build_left_for_it(project):
    project.write("setup.py", SETUP_PY)
    setup = "python -c 'import model.built; print(model.WORD, model.built.WORD)' >made"
    show = "cat made; python -c 'import model.built; print(model.built.WORD)'"
    for word, flavour in (("old", "a"), ("new", "a"), ("new", "b")):
        project.write("model/__init__.py", f"WORD = {word!r}")
        job = project.client.submit(show, setup=setup, environment="auto", env={"FLAVOUR": flavour})
        assert output(job).split() == [word, flavour, flavour]


def test_a_package_that_a_setup_patches_stays_whole_for_other_jobs(project, wheels):
    project.write("requirements.txt", f"--no-index\n-f {wheels}\nleaf")
    show = [os.path.basename(sys.executable), "-c", "import leaf; print(leaf.__version__)"]
    patch = f"echo '__version__ = 0' | tee {PACKAGES}/leaf.py"
    assert output(project.client.submit(show, environment="auto")) == "2.0\n"
    assert output(project.client.submit(show, environment="auto", setup=patch)) == "0\n"
    assert output(project.client.submit(show, environment="auto")) == "2.0\n"


def test_the_job_has_the_virtual_environment_that_its_setup_had(project):
    seen, own = output(
        project.client.submit("cat seen; echo $VIRTUAL_ENV", setup="echo $VIRTUAL_ENV >seen")
    ).split()
    assert seen == own


def test_in_place_a_setup_follows_a_file_that_its_requirements_include(project):
    project.write("requirements.txt", "-r needs/base.txt")
    project.write("needs/base.txt", "-r pins.txt")
    for version in ("1.0", "2.0"):
        project.write("needs/pins.txt", f"leaf=={version}")
        show = ["python", "-c", "import leaf; print(leaf.__version__)"]
        job = project.client.submit(show, setup="uv pip install -r requirements.txt", in_place=True)
        assert output(job) == f"{version}\n"


def test_a_setup_follows_a_module_that_it_read_as_bytecode(project):
    py_compile.compile(project.write("model.py", "print('old')"))
    for text in ("", "print('newer')"):
        if text:
            project.write("model.py", text)
        job = project.client.submit("cat made", setup="python -c 'import model' >made")
        assert output(job) == ("newer\n" if text else "old\n")
