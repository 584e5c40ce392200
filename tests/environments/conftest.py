"""A package index on loopback, and settings that lead uv and pip to it alone."""

import pytest

from tests.support.package_index import PackageIndex, make_wheel
from tests.support.projects import build_tools, use_index


@pytest.fixture(scope="session")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    for version in ("1.0", "2.0"):
        make_wheel(folder, "leaf", version)
    make_wheel(folder, "branch", requires=["leaf"])
    make_wheel(folder, "other")
    build_tools(folder)
    return folder


@pytest.fixture
def index(wheels, tmp_path, monkeypatch):
    with PackageIndex() as served:
        served.add(wheels)
        use_index(served.index_url, tmp_path, monkeypatch)
        yield served
