import pytest


@pytest.fixture
def small_home(small_disk, make_home):
    """`small_home(MIB, CONFIG)` gives a home on a disk of its own, and that disk."""

    def make(size_mib, config):
        home, disk = make_home(), small_disk(size_mib)
        home.path = disk.path / "home"
        home.configure(config)
        return home, disk

    return make
