import os
import subprocess
import sys

import pytest

from tests.support import require
from tests.support.nodes import NodeRig
from tidemill.protocol.messages import Stop

MIB = 1 << 20


def using(mib, then="time.sleep(60)"):
    return [sys.executable, "-S", "-c", f"import os, time; data = b'x' * ({mib} << 20); print('up'); {then}"]


@pytest.mark.parametrize("system", ["this_system", "PortableSystem"])
def test_the_job_most_above_its_request_is_killed_only_under_pressure(tmp_path, system):
    with NodeRig(tmp_path, capacity_memory_bytes=300 * MIB) as node:
        node.start_altered_agent(
            "process_table.PortableSystem.table_interval_s = 0.2; "
            f"daemon.this_system = process_table.{system}"
        )
        node.connect()
        assert node.run(using(100, "time.sleep(0.6)"), memory_bytes=10 * MIB).exit_code == 0
        greedy = node.start(using(120), memory_bytes=10 * MIB)
        node.first_line(greedy)
        larger = node.start(using(200), memory_bytes=190 * MIB)
        ended = node.ending(greedy)
        assert ended.outcome == "out-of-memory"
        assert "asked for 10 MiB" in ended.detail
        node.send(Stop(larger))
        assert node.ending(larger).outcome == "stopped"


def test_memory_that_forked_workers_share_counts_once(tmp_path):
    require(sys.platform == "linux", "needs Linux")
    with NodeRig(tmp_path, capacity_memory_bytes=200 * MIB) as node:
        node.connect()
        assert node.run(using(100, "os.fork(); os.fork(); time.sleep(0.7)")).outcome == "exited"


def test_a_kill_by_the_kernel_is_recognised(tmp_path):
    kills = tmp_path / "kills"
    kills.write_text("")
    with NodeRig(tmp_path) as node:
        count = f"lambda self: len(open({str(kills)!r}).read())"
        node.start_altered_agent(
            f"process_table.LinuxSystem.oom_kills = process_table.PortableSystem.oom_kills = {count}"
        )
        node.connect()
        assert node.run("kill -9 $$").outcome == "exited"
        assert node.run(f"echo >> {kills}; kill -9 $$").outcome == "out-of-memory"


@pytest.mark.system
@pytest.mark.parametrize(
    "filler",
    ["cat /dev/zero > big", "cat /dev/zero > $TIDEMILL_SCRATCH/big 2>/dev/null; sleep 60"],
)
def test_a_job_that_fills_the_disk_says_so_and_the_rest_run(tmp_path, filler):
    require(sys.platform == "linux" and os.geteuid() == 0, "needs root on Linux, to mount a small disk")
    node = NodeRig(tmp_path)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "small", node.directory], check=True)
    try:
        with node:
            node.connect()
            neighbour = node.start(
                f"echo up; until [ -e {tmp_path}/go ]; do sleep 0.02; done; seq 9999 | tee out"
            )
            node.first_line(neighbour)
            ended = node.run(f"echo note > note; {filler}")
            assert (ended.outcome, node.files(ended.outputs)) == ("out-of-disk", {"note": b"note\n"})
            assert "disk was full" in ended.detail
            (tmp_path / "go").touch()
            assert node.files(node.ending(neighbour).outputs)["out"].endswith(b"9999\n")
            assert node.printed("head -c 30000000 /dev/zero > $TIDEMILL_SCRATCH/f; echo ok") == "ok\n"
            too_large = node.run(["true"], snapshot=node.tree({"huge": bytes(70 * MIB)}))
            assert too_large.outcome == "out-of-disk"
    finally:
        subprocess.run(["umount", "--lazy", node.directory], check=True)
