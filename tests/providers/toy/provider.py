import hashlib
import json
import subprocess
import sys
import threading
from pathlib import Path

from tests.providers.toy.definition import DEFINITION
from tidemill.common.filesystem import remove_tree, write_atomically
from tidemill.model.machines import Fault, Machine, MachineState
from tidemill.providers.base import MachineAccess, Provider, ProviderError

_ADDRESS = "127.0.0.1"


class ToyProvider(Provider):
    """A machine is a record, and while it lives also a folder for its agent."""

    def __init__(self, site, owner):
        self._lab = Path(site.folder)
        self._folder = self._lab / owner.home_id
        self._lock = threading.Lock()

    def offers(self, config, pool):
        if not self._lab.is_dir():
            raise ProviderError(Fault.INVALID, f"there is no lab {self._lab}. Make that folder.")
        return DEFINITION.estimate_offers(config, pool)

    def prepare(self, pool, order):
        stem = hashlib.sha256(order.token.encode()).hexdigest()[:8]
        wanted = {"count": order.count, "min_count": order.min_count}
        return {"stem": stem, "launch_id": order.launch_id, "hosts": pool.hosts, **wanted}

    def launch(self, parameters):
        with self._lock:
            if not self._of_launch(parameters):
                taken = {one.instance_id.split("-")[0] for one in self.machines() if one.address}
                free = [host for host in parameters["hosts"] if host not in taken][: parameters["count"]]
                if len(free) < parameters["min_count"]:
                    raise ProviderError(Fault.SOLD_OUT, "every host is taken")
                for instance_id in (f"{host}-{parameters['stem']}" for host in free):
                    (self._folder / instance_id).mkdir(parents=True)
                    write_atomically(self._folder / f"{instance_id}.json", json.dumps(parameters))
            if not any(one.address for one in self._of_launch(parameters)):
                raise ProviderError(Fault.SPENT_TOKEN, "its hosts have been given back")
            return self._of_launch(parameters)

    def _of_launch(self, parameters):
        return [one for one in self.machines() if one.launch_id == parameters["launch_id"]]

    def machines(self, expected_ids=()):
        return [_describe(record) for record in sorted(self._folder.glob("*.json"))]

    def terminate(self, instance_ids):
        for node in (self._folder / instance_id for instance_id in instance_ids):
            for archive in node.glob("agent-*.pyz"):
                subprocess.run([sys.executable, "-I", "-S", archive, "stop", node], check=True)
            remove_tree(node)

    def access(self, pool, instance_id):
        return MachineAccess(local_directory=self._folder / instance_id)

    def clean_up(self):
        return [one.instance_id for one in self.machines() if one.address]


def _describe(record):
    launch_id = json.loads(record.read_text())["launch_id"]
    if record.with_suffix("").exists():
        return Machine(record.stem, MachineState.RUNNING, launch_id, _ADDRESS, _ADDRESS)
    return Machine(record.stem, MachineState.TERMINATED, launch_id)


PROVIDER = ToyProvider
