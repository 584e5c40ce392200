"""Fixtures for every test."""

import contextlib

import pytest

from tests.support import require
from tests.support.quick import skip_if_quick
from tests.testhosts.light import Lab, missing_needs


@contextlib.contextmanager
def new_lab(tmp_path_factory):
    skip_if_quick()
    missing = missing_needs()
    require(not missing, missing)
    with contextlib.closing(Lab(tmp_path_factory.mktemp("lab"))) as lab:
        yield lab


@pytest.fixture
def lab(tmp_path_factory):
    """It has no host until `add_host`."""
    with new_lab(tmp_path_factory) as lab:
        yield lab


@pytest.fixture
def booted_lab(booting_cloud, tmp_path_factory):
    """It has no host until `boot`. The test runs on the cloud's laptop."""
    from tests.testhosts.booted import BootedLab

    return BootedLab(booting_cloud, tmp_path_factory.mktemp("lab"))
