"""Keeps a whole run short: the order in which files go to the workers, and the garbage collector."""

import gc

import pytest

# A worker holds millions of objects that stay, such as moto's tables and botocore's models.
_GC_THRESHOLDS = (50_000, 10, 10)
_SHARE_OF_FILES_BEFORE_THE_LAST_BOOT = 0.6

gc.set_threshold(*_GC_THRESHOLDS)


def pytest_collection_finish():
    gc.freeze()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Files with many tests go first, and those marked `system` are spread among the earlier ones.

    Tests on machines that boot are long and often wait. So they run beside tests that compute, and none of
    them is left to run alone at the end.
    """
    if config.getoption("loadscopereorder"):  # xdist would undo it
        return
    files = {}
    for item in items:
        files.setdefault(item.path, []).append(item)
    system, others = [], []
    for tests in sorted(files.values(), key=len, reverse=True):
        (system if any(test.get_closest_marker("system") for test in tests) else others).append(tests)
    step = _SHARE_OF_FILES_BEFORE_THE_LAST_BOOT * len(others) / max(len(system), 1)
    for number, tests in enumerate(reversed(system)):
        others.insert(number + int(number * step), tests)
    items[:] = [test for tests in others for test in tests]
