"""TMPDIR is the attempt's scratch folder."""

import os
import sys
from pathlib import Path

import pytest

from tests.support import eventually
from tests.support.nodes import NodeRig


@pytest.fixture
def node(tmp_path):
    with NodeRig(tmp_path / ("deep" * 20)) as rig:
        rig.connect()
        yield rig


def test_it_is_the_scratch_and_goes_with_the_attempt(node):
    line = 'test "$TMPDIR" = "$TIDEMILL_SCRATCH" && realpath "$(mktemp)" && echo "$TMPDIR"'
    file, short = node.printed(line, inherited={"TMPDIR": "/var/tmp", "PATH": os.defpath}).split()
    assert Path(file).is_relative_to(node.directory)
    eventually(lambda: not os.path.exists(file), "the file to go")
    node.disconnect()
    node.agent_command("stop")
    assert not Path(short).parents[2].exists()


def test_an_option_overrides_it(node):
    assert node.printed("echo $TMPDIR", env={"TMPDIR": "/var/tmp"}) == "/var/tmp\n"


def test_a_socket_fits_in_it(node):
    program = "from multiprocessing.connection import Listener; print(Listener().address)"
    assert Path(node.printed([sys.executable, "-c", program]).strip()).parent.parent.name == "scratch"
