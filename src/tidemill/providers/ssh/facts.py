"""What a host was found to have, and the offer that follows from that and its entry."""

from __future__ import annotations

import contextlib
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from tidemill.common.filesystem import write_atomically
from tidemill.common.records import from_peer, to_json
from tidemill.model.logins import SshLogin
from tidemill.model.offers import ON_DEMAND, Offer
from tidemill.model.resources import GIB, MILLI, Resources
from tidemill.providers.gpus import Gpu, read_gpu
from tidemill.providers.ssh.hosts import Host

SSH = "ssh"


@dataclass(frozen=True)
class HostFacts:
    """As `describe_host` prints them."""

    system: str  # such as Linux
    arch: str
    python: str  # its version
    cpus: float
    memory_bytes: int
    disk_bytes: int  # of the file system that holds the pool's directory
    free_disk_bytes: int
    directory: str  # in full
    gpus: list[str]  # nvidia-smi's line for each
    visible_gpus: list[int]  # those that the login's CUDA_VISIBLE_DEVICES leaves
    gpu_problem: str  # why nvidia-smi, which is there, named none
    address: str  # at which ssh reached it
    boot_id: str
    container_engine: str  # that the login may use
    may_run_programs: bool  # from the directory
    write_problem: str  # why nothing can be written in the directory
    is_full: bool = False  # which is then that problem


class FactsCache:
    """The last facts of each host, so that jobs can be judged and plans made while it is out of reach."""

    def __init__(self, home: Path) -> None:
        self._folder = home / SSH / "facts"

    def _path(self, login: SshLogin) -> Path:
        return self._folder / f"{_digest(login.destination, login.port)}.json"

    def read(self, login: SshLogin) -> HostFacts | None:
        with contextlib.suppress(OSError, ValueError):
            return from_peer(HostFacts, json.loads(self._path(login).read_bytes()))
        return None

    def write(self, login: SshLogin, facts: HostFacts) -> None:
        with contextlib.suppress(OSError):  # they can be asked for again
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(self._path(login), to_json(facts))


def gpu_numbers(host: Host, facts: HostFacts | None) -> tuple[int, ...]:
    """Those that jobs may use. A host that was never reached is taken at its entry's word."""
    if isinstance(host.gpus, tuple):
        return host.gpus
    return tuple(facts.visible_gpus[: host.gpus] if facts else range(host.gpus or 0))


def offer_of(host: Host, facts: HostFacts | None, problem: str = "") -> Offer:
    """With a `problem`, `facts` are given only if it may pass by itself, so that jobs may wait for it."""
    lasting_problem = (not problem and _problem(host, facts)) if facts else problem
    numbers = gpu_numbers(host, facts)
    present = dict(enumerate(map(read_gpu, facts.gpus if facts else ())))
    gpus = [present.get(number, Gpu("", 0)) for number in numbers]
    models = {gpu.model for gpu in gpus}
    capacity = Resources(
        millicpus=round((host.cpus or (facts.cpus if facts else 0)) * MILLI),
        memory_bytes=host.memory_bytes or (facts.memory_bytes if facts else 0),
        milligpus=len(gpus) * MILLI,
        scratch_bytes=(facts.disk_bytes if facts else 0)
        if host.scratch_bytes is None
        else host.scratch_bytes,
        gpu_model=(host.gpu_model if gpus else "") or (models.pop() if len(models) == 1 else ""),
        gpu_memory_bytes=min((gpu.memory_bytes for gpu in gpus), default=0),
    )
    arch = "arm64" if facts and facts.arch in ("arm64", "aarch64") else "x86_64"
    # The memory and the disk that a system reports vary a little, which must not replace its node.
    found = capacity._replace(memory_bytes=round(capacity.memory_bytes / GIB), scratch_bytes=0)
    return Offer(
        host.name,
        ON_DEMAND,
        Resources() if lasting_problem else capacity,
        hourly_usd=0.0,
        arch=arch,
        host=host.name,
        host_hash=_digest(found, arch, numbers, host.memory_bytes, host.scratch_bytes),
        runs_containers=(not facts or bool(facts.container_engine))
        if host.containers is None
        else host.containers,
        problem=lasting_problem or problem,
    )


def _problem(host: Host, facts: HostFacts) -> str:
    if facts.system != "Linux":
        return f"it runs {facts.system}, and a host must run Linux. Remove it from `hosts`"
    if facts.write_problem:
        cure = (
            "Free some space there, or set the pool's `directory` to a larger disk"
            if facts.is_full
            else "Set the pool's `directory` to a folder that the login may write in"
        )
        return f"it cannot write in {facts.directory}: {facts.write_problem}. {cure}"
    if isinstance(host.gpus, tuple) and max(host.gpus, default=-1) >= len(facts.gpus):
        return _lacks_gpus(f"GPU {max(host.gpus)}", len(facts.gpus), facts)
    if isinstance(host.gpus, int) and host.gpus > len(facts.visible_gpus):
        return _lacks_gpus(f"{host.gpus} of them", len(facts.visible_gpus), facts)
    return ""


def _lacks_gpus(wanted: str, count: int, facts: HostFacts) -> str:
    if facts.gpu_problem:
        return f"its `gpus` cannot be found, as {facts.gpu_problem}. Have the driver mended, or set `gpus: 0`"
    found = f"nvidia-smi finds {count}, numbered from 0" if count else "nvidia-smi finds none there"
    return f"its `gpus` asks for {wanted}, and {found}. Mend its entry in `hosts`"


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]
