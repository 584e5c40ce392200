import pytest

from tests.support.nodes import NodeRig
from tests.support.quick import even_if_quick


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """Shared by the tests of a file, which leave it as they found it."""
    with even_if_quick():
        rig = NodeRig(tmp_path_factory.mktemp("node"))
    with rig:
        rig.connect()
        yield rig
        assert (rig.directory / "agent.log").read_text() == ""
