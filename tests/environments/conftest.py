"""A package index on loopback, and settings that lead uv and pip to it alone."""

import os

import pytest

from tests.support.package_index import PackageIndex, make_wheel
from tests.support.projects import build_tools

_OWN_SETTINGS = ("PIP_", "UV_", "CONDA", "MAMBA", "VIRTUAL_ENV", "SSL_CERT_FILE")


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
        for name in [name for name in os.environ if name.startswith(_OWN_SETTINGS)]:
            monkeypatch.delenv(name)
        for name, value in {
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PIP_INDEX_URL": served.index_url,
            "UV_DEFAULT_INDEX": served.index_url,
            "UV_CACHE_DIR": tmp_path / "uv-cache",
            "UV_PYTHON_DOWNLOADS": "never",
            "XDG_CONFIG_HOME": tmp_path / "config",
        }.items():
            monkeypatch.setenv(name, str(value))
        yield served
