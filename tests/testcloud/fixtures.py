"""Fixtures for every test. They import moto late, since that takes a second."""

import pytest

from tests.support import require
from tests.support.quick import skip_if_quick


def _point_at(cloud, monkeypatch):
    for name, value in cloud.env.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def cloud(monkeypatch):
    """A fresh cloud in which nothing boots. The environment points at it."""
    skip_if_quick()
    from tests.testcloud.cloud import Cloud

    with Cloud() as cloud:
        _point_at(cloud, monkeypatch)
        yield cloud


@pytest.fixture
def booting_cloud(monkeypatch):
    """A fresh cloud whose machines boot. The test, and whatever it starts, runs on the cloud's laptop."""
    from tests.testcloud.booting import BootingCloud, missing_needs

    missing = missing_needs()
    require(not missing, missing)
    with BootingCloud() as cloud, cloud.laptop():
        _point_at(cloud, monkeypatch)
        yield cloud


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "booting_cloud" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.system)
