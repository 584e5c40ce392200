"""The home's own list of the nodes that it has on hosts: a file for each."""

from __future__ import annotations

import json
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from tidemill.common.filesystem import write_atomically
from tidemill.common.records import from_stored, to_json
from tidemill.model.logins import HostTarget
from tidemill.providers.ssh.facts import SSH

KEEP_TERMINATED_S = 3600.0


@dataclass(frozen=True)
class HostNode:
    instance_id: str
    launch_id: str
    pool: str
    host: str
    address: str  # at which other hosts reach it
    target: HostTarget
    terminated_at: float | None = None  # once the host has confirmed it


class NodeRecords:
    def __init__(self, home: Path) -> None:
        self._folder = home / SSH / "nodes"

    def all(self) -> dict[str, HostNode]:
        found = {}
        for path in sorted(self._folder.glob("*.json")):
            node = from_stored(HostNode, json.loads(path.read_bytes()))
            if node.terminated_at and time.time() - node.terminated_at > KEEP_TERMINATED_S:
                path.unlink()
            else:
                found[node.instance_id] = node
        return found

    def live(self) -> list[HostNode]:
        return [node for node in self.all().values() if not node.terminated_at]

    def save(self, node: HostNode) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(self._folder / f"{node.instance_id}.json", to_json(node))

    def forget_all(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
