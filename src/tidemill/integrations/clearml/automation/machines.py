"""The machines that a subclass's `spin_up_worker` was asked for. A file keeps them across restarts."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from tidemill.common.filesystem import write_atomically
from tidemill.config.home import Home
from tidemill.inputs.text import read_bytes
from tidemill.integrations.clearml.polling import queue_key, queue_lock
from tidemill.model.errors import InputError

MAX_FILE_BYTES = 16 << 20
AWAIT_SCRIPT_S = 60.0


class WorkerId:
    """PREFIX:RESOURCE:INSTANCE_TYPE:CLOUD_ID, of which the last part may be missing."""

    def __init__(self, worker_id: str) -> None:
        parts = worker_id.split(":")
        if len(parts) not in (3, 4) or not all(parts):
            raise ValueError(f"{worker_id!r} is not the id of an autoscaler's worker.")
        self.prefix, self.name, self.instance_type, self.cloud_id = [*parts, ""][:4]


@dataclass
class Machine:
    queue: str
    resource: str
    instance_id: str = ""  # unknown until `spin_up_worker` returns it, or its worker registers
    worker_id: str = ""  # once ClearML has listed it
    job_id: str = ""  # if Tidemill rented it
    is_given_up: bool = False  # it should be spun down, and has no id
    key: str = field(default_factory=lambda: os.urandom(8).hex())

    def __str__(self) -> str:
        return f"{self.instance_id or 'a machine of unknown id'} ({self.resource})"


class MachineFiles:
    """One for each queue, which only the holder of that queue's lock writes."""

    def __init__(self, home: Home, prefix: str, queues: Iterable[str]) -> None:
        self._paths = {queue: home.clearml_machines_file(queue_key(prefix, queue)) for queue in queues}

    def load(self) -> list[Machine]:
        return [machine for path in self._paths.values() for machine in _read(path)]

    def save(self, machines: Iterable[Machine], queue: str) -> None:
        if records := [asdict(machine) for machine in machines if machine.queue == queue]:
            write_atomically(self._paths[queue], json.dumps(records))
        else:
            self._paths[queue].unlink(missing_ok=True)


def doubts_at_down(home: Home) -> list[str]:
    """Tidemill cannot end the machines that it did not rent. A script that runs is given time to."""
    doubts = []
    for path in home.clearml_machines_files():
        with suppress(Timeout), FileLock(queue_lock(home, path.stem.rpartition("-")[2]), AWAIT_SCRIPT_S):
            pass
        try:
            outside = [str(machine) for machine in _read(path) if not machine.job_id]
        except InputError as error:
            doubts.append(str(error))
            continue
        if outside:
            doubts.append(
                f"a ClearML script's own spin_up_worker started {', '.join(outside)}. "
                f"Start that script again, or end them by hand and delete {path}"
            )
    return doubts


def _read(path: Path) -> list[Machine]:
    if not path.exists():
        return []
    try:
        return [Machine(**record) for record in json.loads(read_bytes(path, MAX_FILE_BYTES))]
    except (ValueError, TypeError):
        raise InputError(
            f"{path} is damaged. Look for machines that your ClearML autoscaler left running, and delete it."
        ) from None
