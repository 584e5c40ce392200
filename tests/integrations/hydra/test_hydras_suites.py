"""Hydra's own tests for launchers. Their sweep's folder is absolute, and outside the workdir."""

import logging

import pytest

suites = pytest.importorskip("hydra.test_utils.launcher_common_tests")


@pytest.fixture(autouse=True)
def _home_and_logging(shared_home, monkeypatch):
    """Hydra replaces the root logger's handlers and level."""
    root = logging.getLogger()
    level = root.level
    monkeypatch.setattr(root, "handlers", [])
    yield
    root.setLevel(level)


@pytest.mark.parametrize(("launcher_name", "overrides"), [("tidemill", [])])
class TestLauncher(suites.LauncherTestSuite):
    test_sweep_1_job_strict = None  # the same as test_sweep_1_job


@pytest.mark.parametrize(("launcher_name", "overrides"), [("tidemill", ["hydra.sweeper.max_batch_size=2"])])
class TestBatches(suites.BatchedSweeperTestSuite):
    pass
