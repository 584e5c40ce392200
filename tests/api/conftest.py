import contextlib

import pytest

from tests.support.homes import TempHome
from tests.support.quick import even_if_quick
from tests.support.servers import TEAM_CONFIG, TeamServer


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """One team server for all of a module's tests."""
    with even_if_quick():
        home = TempHome(tmp_path_factory.mktemp("h"), TEAM_CONFIG)
    with contextlib.closing(home):
        with contextlib.closing(TeamServer(home)) as running:
            yield running
        assert "Traceback" not in home.log()


@pytest.fixture
def make_server(make_home):
    with contextlib.ExitStack() as stack:
        yield lambda *flags, config=TEAM_CONFIG, **settings: stack.enter_context(
            contextlib.closing(TeamServer(make_home(config), *flags, **settings))
        )
