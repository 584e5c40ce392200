"""What a node keeps: a bounded number of whole builds."""

import os
import shutil

from tests.support import eventually
from tests.support.nodes import NodeRig
from tidemill.agent.builds.cache import ENVIRONMENT, MAX_KEPT


def records(node):
    return [name for name in os.listdir(f"{node.directory}/envs") if name.endswith(".json")]


def test_the_least_used_build_goes_first_and_never_one_in_use(tmp_path):
    with NodeRig(tmp_path) as node:
        # A sync so slow that builds are given up while it lasts.
        node.start_altered_agent("import os, time; os.sync = lambda: time.sleep(1)")
        node.connect()

        def start(name, command):
            setup = f"echo {name} >>{tmp_path}/runs; touch $TIDEMILL_ENV/made"
            return node.start(command, setup=setup, path=str(tmp_path / "bin"))

        (tmp_path / "bin").mkdir()
        for program in ("touch", "sleep", "ls"):  # and no Python, whose environments are slow to make
            (tmp_path / "bin" / program).symlink_to(shutil.which(program))
        busy = start(
            "busy", f"echo waiting; until [ -e {tmp_path}/gate ]; do sleep 0.05; done; ls $TIDEMILL_ENV/made"
        )
        node.hear("log_grew", lambda key: key == busy)
        names = [str(number) for number in range(MAX_KEPT[ENVIRONMENT])]
        for name in (*names, names[-1], names[0]):
            assert node.ending(start(name, ":")).exit_code == 0
        (tmp_path / "gate").touch()
        assert node.ending(busy).exit_code == 0
        assert (tmp_path / "runs").read_text().split() == ["busy", *names, names[0]]
        eventually(lambda: len(records(node)) == MAX_KEPT[ENVIRONMENT], lambda: str(records(node)))


def test_a_whole_build_outlives_its_agent_and_a_half_made_one_does_not(tmp_path):
    whole = {"setup": f"echo whole >>{tmp_path}/runs"}
    half = {"setup": f"touch $TIDEMILL_ENV/half; echo begun; test -e {tmp_path}/mended || sleep 60"}
    with NodeRig(tmp_path) as node:
        node.connect()
        node.run("true", **whole)
        eventually(lambda: records(node), "the record of the build")
        key = node.start("true", **half)
        node.hear("log_grew", lambda grown: grown == key)
        os.kill(node.agent_pid, 9)
        node.connect()
        assert node.run("true", **whole).exit_code == 0
        eventually(lambda: not any("half" in names for *_, names in os.walk(tmp_path)), "its deletion")
        assert (tmp_path / "runs").read_text() == "whole\n"
