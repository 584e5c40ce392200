"""`pytest --quick` runs only the tests that need no machine of their own. scripts/check uses it.

No list says which those are. Whatever starts a controller, an agent or a test cloud calls `skip_if_quick`,
so a new test falls on the right side by what it uses. Tests marked `system` or `slow` are left out too.
"""

import contextlib

import pytest

_is_quick = False


def skip_if_quick():
    if _is_quick:
        pytest.skip("not among the quick tests")


@contextlib.contextmanager
def even_if_quick():
    """For a fixture whose one server or agent serves all the tests of a file."""
    global _is_quick
    was_quick, _is_quick = _is_quick, False
    try:
        yield
    finally:
        _is_quick = was_quick


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only the tests that need no machine of their own")


def pytest_configure(config):
    global _is_quick
    _is_quick = config.getoption("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("system") or item.get_closest_marker("slow"):
        skip_if_quick()
