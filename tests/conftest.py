"""Makes every test safe to run on a developer's machine, and loads the shared fixtures."""

import os
import signal
import uuid

import pytest

from tests.support import environment, leftovers, network_guard
from tidemill.common import notices

pytest_plugins = [
    "tests.support.quick",
    "tests.support.pace",
    "tests.support.disks",
    "tests.support.homes",
    "tests.support.minio",
    "tests.testcloud.fixtures",
    "tests.testhosts.fixtures",
]
pytest.register_assert_rewrite("tests.engines.helpers", "tests.fleet.helpers")

# At import, so that collection and fixtures of any scope are covered too.
environment.make_safe(os.environ)
network_guard.install()

# Under `nohup` or `&`, the programs that tests start would inherit an ignored signal, but not a handler.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture(scope="session", autouse=True)
def _no_process_is_left():
    yield
    if lines := leftovers.end_leftovers(leftovers.TESTS_BY_HOME):
        pytest.fail("\n".join(["Processes outlived their tests, and are now ended:", *lines]), pytrace=False)


@pytest.fixture(scope="session", autouse=True)
def _session_home(tmp_path_factory):
    os.environ["TIDEMILL_HOME"] = str(home := tmp_path_factory.getbasetemp() / "home")
    leftovers.watch(home, "a fixture that is shared between tests")


@pytest.fixture(autouse=True)
def _own_home(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.getbasetemp() / f"home-{uuid.uuid4().hex[:8]}"
    monkeypatch.setenv("TIDEMILL_HOME", str(home))
    leftovers.watch(home)


@pytest.fixture(autouse=True)
def _notices_go_to_the_log(monkeypatch):
    """A command that runs inside a test's process puts its own printer there."""
    monkeypatch.setattr(notices, "announce", notices.announce)
