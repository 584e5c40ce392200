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
@pytest.mark.usefixtures("hydra_restore_singletons")
class TestLauncher:
    """The suite's other cases differ from these only in how Hydra composes a config."""

    get_task_function = suites.LauncherTestSuite.get_task_function
    test_sweep_2_jobs = suites.LauncherTestSuite.test_sweep_2_jobs
    test_sweep_with_custom_resolver = suites.LauncherTestSuite.test_sweep_with_custom_resolver
