"""A project is built while its packages are installed, unless its build may need them."""

import json

import pytest

from tests.support.package_index import make_wheel
from tests.support.projects import pyproject

CONFIG = """
pools:
  here: {provider: local, cpus: 4, memory: 8GiB, max_nodes: 1, environment: auto}
"""
COMMAND = "python", "-c", "import model, leaf; print(leaf.__version__)"


@pytest.fixture
def run(index, shared_home):
    def run(setup_code, *dependencies, more="", options=(), code=0):
        shared_home.write("pyproject.toml", pyproject("leaf", *dependencies, backend="setuptools", more=more))
        shared_home.write("setup.py", f"{setup_code}\nimport setuptools; setuptools.setup()")
        shared_home.write("src/model/__init__.py", "")
        return shared_home.cli("run", *options, *COMMAND, code=code)

    return run


@pytest.mark.parametrize(
    "settings",
    [
        {"more": "[tool.uv]\nno-build-isolation = true"},
        {"more": "[tool.uv]\nno-build-isolation-package = ['model']"},
        {"options": ["--env", "UV_NO_BUILD_ISOLATION=1"]},
    ],
)
def test_a_build_without_isolation_finds_the_packages(run, settings):
    assert run("import leaf", "setuptools", **settings).stdout == "2.0\n"


def test_packages_that_cannot_be_installed_end_the_projects_build(run, index, tmp_path):
    index.add(make_wheel(tmp_path, "odd", files={"odd-1.0.data/nowhere/file": ""}))
    failed = run("import time; time.sleep(600)", "odd", options=["--json"], code=None)
    assert "the packages of pyproject.toml could not be installed" in json.loads(failed.stdout)["reason"]


def test_the_packages_are_kept_when_the_projects_build_fails(run):
    failed = run("raise SystemExit(1)", "other", options=["--json"], code=None)
    assert "building the environment" in failed.stderr
    assert "the project in . could not be installed" in json.loads(failed.stdout)["reason"]
    mended = run("", "other")
    assert (mended.stdout, "building the environment" in mended.stderr) == ("2.0\n", False)
