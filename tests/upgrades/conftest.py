import pytest

from tests.upgrades.releases import FIRST, unpack_release


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The `env` with which a command is that of the first release."""
    return unpack_release(FIRST, tmp_path_factory.mktemp("released"))
