"""What a node leaves on a shared host's disk."""

import asyncio
import dataclasses
import os
import time

from tests.support import eventually
from tests.support.nodes import is_running
from tidemill.agent.builds import cache
from tidemill.agent.builds.file_tracing import SourceFolder
from tidemill.agent.layout import Layout
from tidemill.agent.sharing.disk_bounds import KEEP_UNUSED_BUILDS_S
from tidemill.links.archive import agent_archive
from tidemill.protocol.messages import Release

SMALL_BOUND = """
from tidemill.agent.sharing import disk_bounds
disk_bounds.MAX_UNUSED_BLOB_BYTES = 2_500_000
daemon.PRUNE_EVERY_S = daemon.HOUSEKEEPING_S = node_storage.KEEP_UNUSED_BLOBS_WHEN_TIGHT_S = 0.05
node_storage.TIGHT_FRACTION = 0
"""


def test_delivered_outputs_are_kept_only_up_to_a_bound(new_host):
    host = new_host(alteration=SMALL_BOUND)

    def sizes():
        return sorted(
            size for path in (host.directory / "blobs").iterdir() if (size := path.stat().st_size) >= 1e6
        )

    endings = [host.run(f"head -c {1_000_000 + number} /dev/urandom > out") for number in range(5)]
    for ended in endings[1:]:
        host.send(Release(ended.key))
    eventually(lambda: len(sizes()) == 3, sizes)
    time.sleep(0.2)
    assert sizes() == [1_000_000, 1_000_003, 1_000_004]


def test_only_the_latest_unused_environments_are_kept_and_not_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "WANTED_FREE_BYTES", 0)
    (layout := Layout(str(tmp_path))).make()

    async def kept_after_each_cleaning():
        builds, made, kept = cache.BuildCache(layout), [], []
        for number in range(6):
            made.append(
                await builds.begin(cache.ENVIRONMENT, str(number), SourceFolder(str(tmp_path), None, {}))
            )
            os.mkdir(made[-1].folder)
            builds.keep(made[-1])
        for build in made[1:]:
            builds.release(build)
        for _ in range(2):
            await builds.keep_within_shared_bounds()
            kept.append([build.key for build in made if os.path.exists(build.folder)])
            for build in made[:5]:
                build.used_at -= KEEP_UNUSED_BUILDS_S + 1
        return kept

    assert asyncio.run(kept_after_each_cleaning()) == [["0", "3", "4", "5"], ["0", "5"]]


def test_a_restored_home_ends_the_nodes_that_its_backup_lacks_before_it_is_greeted(new_host):
    pids = {}
    for name in ("forgotten", "recorded"):
        host = new_host(name)
        (host.directory / agent_archive().name).write_bytes(agent_archive().content)
        pids[name] = int(host.first_line(host.start("echo $$; exec sleep 600")))
        host.disconnect()
    host = new_host("restored", known_nodes=("recorded", "restored"))
    assert all(map(is_running, pids.values()))
    host.settings = dataclasses.replace(host.settings, epoch=1)
    host.connect()
    assert [name for name, pid in pids.items() if is_running(pid)] == ["recorded"]
    assert sorted(os.listdir(host.directory.parent)) == ["recorded", "restored"]
