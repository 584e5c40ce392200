"""This machine as a provider. A node is a folder, in which its link starts an agent."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tidemill.common.filesystem import remove_tree, write_atomically
from tidemill.config.settings import Config, SiteConfig
from tidemill.model.machines import Fault, LaunchOrder, Machine, MachineState
from tidemill.model.offers import Offer
from tidemill.model.resources import MILLI
from tidemill.providers.base import MachineAccess, Owner, Provider, ProviderError
from tidemill.providers.gpus import Gpu
from tidemill.providers.local.definition import LOCAL, LocalPool
from tidemill.providers.local.this_machine import find_gpus

ADDRESS = "127.0.0.1"
STOP_TIMEOUT_S = 90.0
LIST_TERMINATED_S = 3600.0
_ID_PREFIX = "local-"
_DESCRIPTION = "machine.json"
_OUTDATED = "outdated"
_TERMINATED_SUFFIX = ".terminated"


class LocalProvider(Provider):
    def __init__(self, site: SiteConfig, owner: Owner) -> None:
        self._folder = owner.directory / LOCAL
        self._lock = threading.Lock()

    @functools.cached_property
    def _gpus(self) -> dict[str, Gpu]:
        return find_gpus()

    def offers(self, config: Config, pool: LocalPool) -> list[Offer]:
        return [pool.offer(self._folder, self._gpus.values())]

    def prepare(self, pool: LocalPool, order: LaunchOrder) -> dict[str, Any]:
        return {
            "token": order.token,
            "launch_id": order.launch_id,
            "min_count": order.min_count,
            "count": order.count,
            "gpus": order.offer.capacity.milligpus // MILLI,
        }

    def launch(self, parameters: dict[str, Any]) -> list[Machine]:
        stem = _ID_PREFIX + hashlib.sha256(parameters["token"].encode()).hexdigest()[:10]
        names = [f"{stem}-{number}" for number in range(parameters["count"])]
        with self._lock, _as_provider_error("start a local node"):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if any(self._terminated_marker(name).exists() for name in names):
                raise ProviderError(Fault.SPENT_TOKEN, "this launch's local nodes have been terminated")
            new = [name for name in names if not (self._folder / name).exists()]
            shares = self._share_out_gpus(parameters["gpus"], len(new))
            if len(names) - len(new) + len(shares) < parameters["min_count"]:
                cure = "give each local pool its share in `gpus:`"
                raise ProviderError(Fault.SOLD_OUT, f"other local nodes have this machine's GPUs; {cure}")
            for name, devices in zip(new, shares, strict=False):
                self._make_node(name, parameters["launch_id"], devices)
            return [_describe(self._folder / name) for name in names if (self._folder / name).exists()]

    def _share_out_gpus(self, each: int, nodes: int) -> list[list[str]]:
        """Fewer shares than nodes if the devices run out."""
        if not each:
            return [[] for _ in range(nodes)]
        current = [node for node in self._nodes() if not (node / _OUTDATED).exists()]
        taken = {device for node in current for device in (node / "gpus").read_text().split()}
        # Where none can be found, the pool's word is taken for it.
        devices = self._gpus or map(str, range(len(taken) + each * nodes))
        free = [device for device in devices if device not in taken]
        return [free[first : first + each] for first in range(0, len(free) - each + 1, each)][:nodes]

    def _make_node(self, name: str, launch_id: str, devices: list[str]) -> None:
        draft = self._folder / f"new-{name}"
        draft.mkdir(mode=0o700, exist_ok=True)
        write_atomically(draft / _DESCRIPTION, json.dumps({"launch_id": launch_id}))
        write_atomically(draft / "gpus", " ".join(devices))
        draft.rename(self._folder / name)

    def _nodes(self) -> list[Path]:
        return sorted(path.parent for path in self._folder.glob(f"{_ID_PREFIX}*/{_DESCRIPTION}"))

    def _terminated_marker(self, instance_id: str) -> Path:
        return self._folder / (instance_id + _TERMINATED_SUFFIX)

    def machines(self, expected_ids: Sequence[str] = ()) -> list[Machine]:
        with self._lock, _as_provider_error("list the local nodes"):
            found = {name: Machine(name, MachineState.TERMINATED) for name in expected_ids}
            for marker in self._folder.glob(f"*{_TERMINATED_SUFFIX}"):
                ended_at = marker.stat().st_mtime
                if time.time() - ended_at > LIST_TERMINATED_S:
                    marker.unlink()
                    continue
                state, launch_id = MachineState.TERMINATED, _launch_id(marker)
                found[marker.stem] = Machine(marker.stem, state, launch_id, changed_at=ended_at)
            found.update((node.name, _describe(node)) for node in self._nodes())
            return list(found.values())

    def terminate(self, instance_ids: Sequence[str]) -> None:
        problems = []
        for node in [node for node in self._nodes() if node.name in instance_ids]:
            try:
                with _as_provider_error(f"end the local node {node.name}"):
                    self._terminate(node)
            except ProviderError as error:
                problems += [error] if node.exists() else []
        if problems:
            raise problems[0]

    def _terminate(self, node: Path) -> None:
        # The agent's own archive knows how to end it and its attempts, even if the daemon has died.
        archive = max(node.glob("agent-*.pyz"), key=os.path.getmtime, default=None)
        if archive:
            command = [sys.executable, "-I", "-S", "-X", "utf8", str(archive), "stop", str(node)]
            subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=STOP_TIMEOUT_S
            )
        with self._lock:
            old_folder = node.rename(self._folder / f"old-{node.name}")
            os.utime(old_folder / _DESCRIPTION)
            (old_folder / _DESCRIPTION).replace(self._terminated_marker(node.name))
        remove_tree(old_folder)

    def access(self, pool: LocalPool, instance_id: str) -> MachineAccess:
        return MachineAccess(local_directory=self._folder / instance_id)

    def mark_outdated(self, instance_id: str) -> None:
        """Lets the next node have this one's GPUs. The core starts no job on them until they are free."""
        with contextlib.suppress(OSError):
            (self._folder / instance_id / _OUTDATED).touch()

    def forget_machines(self) -> None:
        for node in self._folder.glob(f"{_ID_PREFIX}*"):
            shutil.rmtree(node, ignore_errors=True)

    def clean_up(self) -> list[str]:
        """Holds' folders stay: they are their users' work."""
        for old_folder in [*self._folder.glob("old-*"), *self._folder.glob("new-*")]:
            remove_tree(old_folder)
        return [f"the local node {node.name}" for node in self._nodes()]


def _launch_id(description: Path) -> str:
    try:
        return str(json.loads(description.read_text())["launch_id"])
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return ""


def _describe(node: Path) -> Machine:
    launch_id = _launch_id(node / _DESCRIPTION)
    return Machine(node.name, MachineState.RUNNING, launch_id, ADDRESS, ADDRESS, LOCAL)


@contextlib.contextmanager
def _as_provider_error(action: str) -> Iterator[None]:
    try:
        yield
    except (OSError, subprocess.SubprocessError) as error:
        output = getattr(error, "stderr", None) or b""
        cause = output.decode(errors="replace").strip()[-500:] or error
        raise ProviderError(Fault.UNKNOWN, f"could not {action}: {cause}") from error


PROVIDER = LocalProvider
