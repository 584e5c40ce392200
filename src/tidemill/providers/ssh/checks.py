"""What `tidemill doctor` asks about each host of a pool."""

from __future__ import annotations

import contextlib
import ipaddress
import shlex
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tidemill.common.formatting import describe_bytes
from tidemill.links.archive import agent_archive
from tidemill.links.openssh.agent_scripts import OPTIONS, find_python
from tidemill.links.openssh.remote_script import RemoteScript
from tidemill.model.logins import SshLogin
from tidemill.model.offers import Offer
from tidemill.model.resources import GIB
from tidemill.providers.checks import ERROR, OK, WARNING, Finding, PoolChecks, Results
from tidemill.providers.ssh.definition import SshPool
from tidemill.providers.ssh.facts import HostFacts, gpu_numbers, offer_of
from tidemill.providers.ssh.hosts import Host
from tidemill.providers.ssh.probes import PROBE_TIMEOUT_S, Probe, Probes

LITTLE_FREE_BYTES = 5 * GIB  # PyTorch with its CUDA libraries takes more
MAX_CHECKS_AT_ONCE = 32
_TRY_AGENT = """
reply ready
answer=$("$python" {options} -c {run_archive} {size} 2>&1) ||
    fail "the agent does not run on its Python ($(printf '%s' "$answer" | tail -n 1))." \\
        'Give another as `python` in the pool'
reply logout "$answer"
"""
_RUN_ARCHIVE = """
import runpy, sys, tempfile
with tempfile.NamedTemporaryFile() as file:
    file.write(sys.stdin.buffer.read(int(sys.argv[1])))
    file.flush()
    sys.argv[1:] = "logout-check", "."
    runpy.run_path(file.name, run_name="__main__")
"""


class HostChecks(PoolChecks):
    def __init__(self, pool: SshPool, probes: Probes) -> None:
        super().__init__(pool, list)
        self._hosts_pool, self._probes = pool, probes
        self._found: dict[Host, HostFacts] = {}

    def run(self) -> Iterator[Finding]:
        pool = self._hosts_pool
        probes = self._probes.start(pool, pool.hosts_in_use)
        with ThreadPoolExecutor(MAX_CHECKS_AT_ONCE) as threads:
            for host, results in zip(
                probes, threads.map(self._examine, probes, probes.values()), strict=True
            ):
                if (facts := probes[host].answer.facts) and results[0][0] == OK:
                    results += self._beside_others(host, facts)
                    self._found[host] = facts
                    self.offers.append(offer_of(host, facts))
                yield from (Finding(pool.name, host.name, *result) for result in results)
        yield from self._unreachable_for_gangs()
        for host in pool.hosts[pool.max_nodes :]:
            message = f"it is not used, as max_nodes is {pool.max_nodes}. Remove that key to use every host."
            yield Finding(pool.name, host.name, WARNING, message)

    def trial_settings(self, offers: Sequence[Offer]) -> dict[str, Any]:
        hosts = [{"host": offer.host, "gpus": 0} for offer in offers]
        return {"hosts": hosts, "ssh_config": self._hosts_pool.ssh_config or None}

    def _examine(self, host: Host, probe: Probe) -> list[tuple[str, str]]:
        probe.thread.join()
        facts, offer = probe.answer.facts, offer_of(host, *probe.answer)
        if offer.problem or facts is None:
            return [(ERROR, f"{offer.problem}.")]
        try:
            logout_problem = _try_agent(self._hosts_pool.login(host), self._hosts_pool.python)
        except OSError as error:
            return [(ERROR, f"{error}.")]
        engine = facts.container_engine
        summary = [
            offer.capacity._replace(scratch_bytes=0).describe(),
            f"{describe_bytes(facts.free_disk_bytes)} free in {facts.directory}",
            f"Python {facts.python}",
            f"--image runs on {engine}"
            if engine
            else "no Docker or Podman that the login may use for --image",
        ]
        return [
            (OK, "; ".join(summary)),
            *_doubts(host, facts),
            *[(WARNING, f"{logout_problem}.")] * bool(logout_problem),
        ]

    def _beside_others(self, host: Host, facts: HostFacts) -> Results:
        gpus = set(gpu_numbers(host, facts))
        for other, its_facts in self._found.items():
            if its_facts.boot_id != facts.boot_id:
                continue
            if gpus & set(gpu_numbers(other, its_facts)):
                cure = "Remove one of the two, or give each its own `gpus`."
                yield WARNING, f"it is the same machine as {other.name}, with the same GPUs. {cure}"
            elif not (host.cpus and other.cpus):
                cure = "Remove one of the two, or give each a part with `cpus` and `memory`."
                yield WARNING, f"it is the same machine as {other.name}, whose cpus count twice. {cure}"

    def _unreachable_for_gangs(self) -> Iterator[Finding]:
        is_one_machine = len({facts.boot_id.split()[-1] for facts in self._found.values()}) == 1
        for host, facts in self._found.items():
            if not (is_one_machine or host.address) and _is_loopback(facts.address):
                message = (
                    f"ssh reaches it at {facts.address}, where the other ranks of a gang cannot. "
                    "Give its entry an `address`."
                )
                yield Finding(self._hosts_pool.name, host.name, WARNING, message)


def _try_agent(login: SshLogin, python: str) -> str:
    """Returns why jobs would not outlive a logout."""
    archive = agent_archive().content
    script = find_python(python) + _TRY_AGENT.format(
        options=OPTIONS, run_archive=shlex.quote(_RUN_ARCHIVE), size=len(archive)
    )
    with contextlib.closing(RemoteScript(login)) as remote:
        remote.start(script)
        remote.reply(PROBE_TIMEOUT_S)
        remote.send(archive, PROBE_TIMEOUT_S)
        return remote.reply(PROBE_TIMEOUT_S).text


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
    if facts.arch not in ("x86_64", "aarch64", "arm64"):
        yield WARNING, f"no environment can be built for its {facts.arch} processor. Use `environment: none`."
    if host.scratch_bytes and host.scratch_bytes > facts.disk_bytes:
        sizes = f"{describe_bytes(host.scratch_bytes)}, and its disk has {describe_bytes(facts.disk_bytes)}"
        yield WARNING, f"its entry offers {sizes}. Lower its `scratch`."
    if not facts.may_run_programs:
        cure = "Set the pool's `directory` to another disk."
        yield WARNING, f"{facts.directory} is mounted noexec, so no environment can be built there. {cure}"
    if facts.free_disk_bytes < LITTLE_FREE_BYTES:
        cure = "Free some space, or set the pool's `directory` to a larger disk."
        yield WARNING, f"only {describe_bytes(facts.free_disk_bytes)} is free for jobs' files. {cure}"


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False
