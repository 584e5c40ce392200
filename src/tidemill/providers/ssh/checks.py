"""What `tidemill doctor` asks about each host of a pool."""

from __future__ import annotations

import ipaddress
from collections.abc import Iterator

from tidemill.common.formatting import describe_bytes
from tidemill.config.settings import Config
from tidemill.model.resources import GIB
from tidemill.providers.checks import ERROR, OK, WARNING, Finding, PoolChecks, Results
from tidemill.providers.ssh.definition import SshPool
from tidemill.providers.ssh.facts import HostFacts, gpu_numbers, offer_of
from tidemill.providers.ssh.hosts import Host
from tidemill.providers.ssh.probes import Probes

LITTLE_FREE_BYTES = 5 * GIB  # PyTorch with its CUDA libraries takes more


class HostChecks(PoolChecks):
    def __init__(self, config: Config, pool: SshPool, probes: Probes) -> None:
        super().__init__(pool, list)
        self._config, self._hosts_pool, self._probes = config, pool, probes
        self._found: dict[Host, HostFacts] = {}

    def run(self) -> Iterator[Finding]:
        pool = self._hosts_pool
        for host, probe in self._probes.start(pool, pool.hosts_in_use).items():
            probe.thread.join()
            facts, offer = probe.answer.facts, offer_of(host, *probe.answer)
            if offer.problem or facts is None:
                yield Finding(pool.name, host.name, ERROR, f"{offer.problem}.")
                continue
            self.offers.append(offer)
            room = f"{describe_bytes(facts.free_disk_bytes)} free in {facts.directory}"
            sizes = offer.capacity._replace(scratch_bytes=0).describe()
            yield Finding(pool.name, host.name, OK, f"{sizes}; {room}; Python {facts.python}")
            for status, message in (*_doubts(host, facts), *self._beside_others(host, facts)):
                yield Finding(pool.name, host.name, status, message)
            self._found[host] = facts
        yield from self._unreachable_for_gangs()
        for host in pool.hosts[pool.max_nodes :]:
            message = f"it is not used, as max_nodes is {pool.max_nodes}. Remove that key to use every host."
            yield Finding(pool.name, host.name, WARNING, message)

    def _beside_others(self, host: Host, facts: HostFacts) -> Results:
        gpus = set(gpu_numbers(host, facts))
        for other, its_facts in self._found.items():
            if its_facts.boot_id == facts.boot_id and gpus & set(gpu_numbers(other, its_facts)):
                cure = "Remove one of the two, or give each its own `gpus`."
                yield WARNING, f"it is the same machine as {other.name}, with the same GPUs. {cure}"

    def _unreachable_for_gangs(self) -> Iterator[Finding]:
        is_one_machine = len({facts.boot_id.split()[-1] for facts in self._found.values()}) == 1
        for host, facts in self._found.items():
            if not (is_one_machine or host.address) and _is_loopback(facts.address):
                message = (
                    f"ssh reaches it at {facts.address}, where the other ranks of a gang cannot. "
                    "Give its entry an `address`."
                )
                yield Finding(self._hosts_pool.name, host.name, WARNING, message)


def _doubts(host: Host, facts: HostFacts) -> Results:
    if facts.gpu_problem and host.gpus is None:
        yield WARNING, f"it offers no GPU, as {facts.gpu_problem}. Have its driver mended."
    if len({facts.gpus[number] for number in gpu_numbers(host, facts)}) > 1:
        cure = "To ask for them by model or size, list only alike ones in its `gpus`."
        yield WARNING, f"its GPUs differ, and each counts as the smallest. {cure}"
    if host.cpus and host.cpus > facts.cpus:
        yield WARNING, f"its entry offers {host.cpus:g} cpus, and it has {facts.cpus:g}. Lower its `cpus`."
    if host.memory_bytes and host.memory_bytes > facts.memory_bytes:
        sizes = f"{describe_bytes(host.memory_bytes)}, and it has {describe_bytes(facts.memory_bytes)}"
        yield WARNING, f"its entry offers {sizes}. Lower its `memory`."
    if facts.free_disk_bytes < LITTLE_FREE_BYTES:
        cure = "Free some space, or set the pool's `directory` to a larger disk."
        yield WARNING, f"only {describe_bytes(facts.free_disk_bytes)} is free for jobs' files. {cure}"


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False
