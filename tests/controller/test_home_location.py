"""Whether a home is the folder that it was, or a copy."""

import pytest

from tidemill.controller.home import location

THEN = {
    "machine": "m",
    "machine_id": "m",
    "product_uuid": "u",
    "board_asset_tag": "i-1",
    "host": "h",
    "path": "/nowhere/home",
    "inode": 7,
    "mount": "first boot",
}
REBOOTED = {"mount": "second boot"}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        pytest.param(REBOOTED, False, id="rebooted"),
        pytest.param(REBOOTED | {"host": "renamed"}, False, id="host renamed"),
        pytest.param({"path": "/nowhere/else"}, False, id="folder renamed"),
        pytest.param({"inode": 8}, False, id="put back in place"),
        pytest.param({"machine_id": "n", "host": "n"}, False, id="a new container on the same volume"),
        pytest.param(REBOOTED | {"product_uuid": "v"}, True, id="a cloned virtual machine"),
        pytest.param(REBOOTED | {"board_asset_tag": "i-2"}, True, id="an instance from its image"),
        pytest.param(REBOOTED | {"machine_id": "n"}, True, id="a cloned disk with a new machine id"),
        pytest.param(REBOOTED | {"machine_id": "n", "inode": 8}, True, id="copied to another machine"),
    ],
)
def test_what_counts_as_a_copy(changes, expected, monkeypatch):
    monkeypatch.setattr(location, "_is_on_network", lambda folder: False)
    assert location.is_copy(THEN, THEN | changes, lambda folder: False) is expected


def test_the_login_machines_of_a_cluster_share_one_home(monkeypatch):
    monkeypatch.setattr(location, "_is_on_network", lambda folder: True)
    assert not location.is_copy(
        THEN, THEN | REBOOTED | {"machine_id": "n", "host": "n"}, lambda folder: False
    )


def test_a_home_of_the_first_release_is_known_on_its_own_machine_only():
    then = {key: THEN[key] for key in ("machine", "path", "inode")}
    assert not location.is_copy(then, THEN, lambda folder: False)
    assert location.is_copy(then, THEN | {"machine_id": "n"}, lambda folder: False)
