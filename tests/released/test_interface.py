from pathlib import Path

from tests.released.interface import CONFIG, interface


def test_every_released_name_is_still_there(make_home):
    released = {
        line for file in Path(__file__).parent.glob("*.txt") for line in file.read_text().splitlines()
    }
    assert {line.split()[0] for line in released} == {
        "command",
        "python",
        "key",
        "route",
        "variable",
        "metric",
        "json",
    }
    assert sorted(released - set(interface(make_home(CONFIG)))) == []
