"""Jobs whose engine cannot start say why, and run no command."""

import os
import venv

import pytest

from tests.engines import helpers

CONFIG = helpers.CONFIG


@pytest.fixture(scope="module")
def bare_path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    return f"{folder}/bin:{os.defpath}"


@pytest.mark.parametrize("engine", ["ray", "dask"])
def test_a_missing_engine_names_the_extra_and_setup(shared_home, bare_path, engine):
    arguments = ["--engine", engine, "--nodes", "2", "--", "echo", "ran"]
    result = shared_home.cli("run", *arguments, env={"PATH": bare_path}, code=125)
    assert f"tidemill[{engine}]" in result.stderr and "--setup" in result.stderr
    assert "Traceback" not in result.stderr and not result.stdout


def test_the_runner_works_under_the_oldest_python(shared_home, tmp_path):
    if not (python := os.environ.get("TIDEMILL_TEST_PYTHON39")):
        pytest.skip("TIDEMILL_TEST_PYTHON39 is not set")
    (tmp_path / "python").symlink_to(python)
    job = shared_home.client.submit(["true"], engine="dask", env={"PATH": str(tmp_path)}).wait(60)
    assert "tidemill[dask]" in job.logs()


def test_a_bad_setting_is_named(shared_home):
    job = shared_home.client.submit(["true"], engine="ray", env={"TIDEMILL_ENGINE_IDLE_S": "5m"}).wait(60)
    assert job.exit_code == 125
    assert job.logs() == "tidemill: TIDEMILL_ENGINE_IDLE_S is '5m'. Give a number above 0, or leave it out.\n"


def test_a_broken_engine_shows_its_last_words(shared_home):
    shared_home.write("lib/ray.py", "print('its own complaint')\nraise OSError('bad install')")
    env = {"PYTHONPATH": str(shared_home.work / "lib")}
    job = shared_home.client.submit(["echo", "ran"], engine="ray", env=env).wait(60)
    assert (job.exit_code, job.logs("stdout")) == (125, "")
    assert "Ray failed: OSError: bad install" in job.logs() and "its own complaint" in job.logs()


def test_a_worker_that_cannot_start_fails_the_job_at_once(shared_home):
    pytest.importorskip("distributed")
    shared_home.write(
        "lib/sitecustomize.py",
        f"""
        import os, runpy, sys
        runpy.run_path({helpers.GUARD!r})
        if os.environ["TIDEMILL_RANK"] != "0":
            sys.modules["distributed"] = None
        """,
    )
    env = {"PYTHONPATH": str(shared_home.work / "lib")}
    job = shared_home.client.submit(["echo", "ran"], engine="dask", nodes=2, env=env)
    job.wait(helpers.PATIENCE_S)
    assert (job.exit_code, job.logs("stdout")) == (125, "")
    assert "rank 1: --engine dask needs Dask" in job.logs()
    assert set(helpers.exit_codes(job)) == {0, 1}


def test_a_later_ray_is_refused_before_anything_starts(shared_home):
    shared_home.write("later/ray.py", "__version__ = '3.0.0'")
    env = {"PYTHONPATH": str(shared_home.work / "later")}
    job = shared_home.client.submit(["echo", "ran"], engine="ray", env=env).wait(60)
    assert (job.exit_code, job.logs("stdout")) == (125, "")
    assert "works with Ray 2.52 to 2.61, and this is Ray 3.0.0" in job.logs()
