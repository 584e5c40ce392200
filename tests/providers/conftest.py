import pytest

from tests.providers import toy
from tidemill.config.providers import PROVIDERS


@pytest.fixture
def with_toy(monkeypatch):
    for name, package in toy.ENTRY.items():
        monkeypatch.setitem(PROVIDERS, name, package)
