"""One node of a Dask cluster: its worker processes and, on rank 0, the scheduler. All speak mutual TLS."""

from __future__ import annotations

import asyncio
import contextlib
import importlib.util
import json
import math
import os
import signal
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar

from .base import Engine
from .scaling import Load
from .settings import LOOPBACK, RankSettings, read_number

# A private key and its self-signed certificate, as PEM, shared by the ranks of one attempt.
KEY_VARIABLE = "TIDEMILL_JOB_KEY"
JOIN_TIMEOUT_S = 300.0
QUESTION_TIMEOUT_S = 60.0
DRAIN_TIMEOUT_S = 3600.0
# A node is let go only if the results would fill at most this share of the others' memory.
MAX_FILL_AFTER_DRAIN = 0.5
_ANY_LOOPBACK_PORT = f"{LOOPBACK}:0"
_TLS = "DASK_DISTRIBUTED__COMM__TLS__"

_Result = TypeVar("_Result")


class DaskEngine(Engine):
    def __init__(self, settings: RankSettings, module_folders: Sequence[str]) -> None:
        super().__init__(settings, module_folders)
        self.scheduler: Any = None
        self._nannies: list[Any] = []
        self._idle_since: dict[int, float] = {}
        self._joined: set[int] = set()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        pem = os.environ[KEY_VARIABLE]
        self.certificate = pem[pem.index("-----BEGIN CERTIFICATE") :]
        self._variables = {f"{_TLS}CA_FILE": self.path("trusted.pem")}
        own_pem = self.path("own.pem")
        for role in ("CLIENT", "SCHEDULER", "WORKER"):
            self._variables[f"{_TLS}{role}__CERT"] = self._variables[f"{_TLS}{role}__KEY"] = own_pem
        with open(own_pem, "w") as file:
            file.write(pem)
        self.trust(self.certificate)
        # Dask reads these when it is imported.
        os.environ.update(self._variables, DASK_TEMPORARY_DIRECTORY=settings.folder)
        os.environ.setdefault("DASK_DISTRIBUTED__WORKER__DAEMON", "False")  # tasks may start processes
        os.environ.setdefault("DASK_DISTRIBUTED__WORKER__HTTP__ROUTES", "[]")
        if not settings.has_dashboard:
            os.environ.setdefault("DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES", "[]")
        from distributed.deploy.utils import nprocesses_nthreads

        asked = min(settings.cpus, int(read_number(os.environ, "TIDEMILL_DASK_PROCESSES", 0)))
        self._processes = asked or settings.gpus or nprocesses_nthreads(settings.cpus)[0]
        sys.path[:0] = module_folders  # the worker processes inherit it

    def trust(self, certificate: str) -> None:
        """Before the start."""
        with open(self.path("trusted.pem"), "a") as file:
            file.write(f"{certificate}\n")

    def _call(self, work: Coroutine[Any, Any, _Result], timeout_s: float) -> _Result:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(timeout_s)

    def start_head(self) -> str:
        return self._call(self._start_scheduler(), JOIN_TIMEOUT_S)

    async def _start_scheduler(self) -> str:
        from distributed import Scheduler

        # Forwarded ports arrive on loopback.
        hosts = list(dict.fromkeys([self.settings.address, LOOPBACK]))
        listeners: dict[str, Any] = {
            "host": hosts,
            "port": [0] * len(hosts),
            "protocol": ["tls"] * len(hosts),
        }
        has_dashboard = self.settings.has_dashboard
        self.scheduler = await Scheduler(
            **listeners,
            dashboard=has_dashboard and importlib.util.find_spec("bokeh") is not None,
            dashboard_address=_ANY_LOOPBACK_PORT,
        )
        self.dashboard_port = self.scheduler.http_server.port if has_dashboard else 0
        return str(self.scheduler.address)

    def start_worker(self, address: str) -> None:
        self._call(self._start_nannies(address), JOIN_TIMEOUT_S)

    async def _start_nannies(self, address: str) -> None:
        from distributed import Nanny

        settings, count = self.settings, self._processes
        devices = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if settings.gpus else []
        options = json.loads(os.environ.get("TIDEMILL_DASK_WORKER_OPTIONS", "{}"))
        resources = options.pop("resources", {})
        self._nannies = []
        for number in range(count):
            own_devices = devices[number % len(devices) :: count] if devices else []
            nanny = Nanny(
                address,
                name=f"{settings.rank}-{number}",
                host=settings.address,
                nthreads=max(1, len(range(number, settings.cpus, count))),
                memory_limit=settings.memory_bytes // count,
                resources={**({"GPU": len(own_devices)} if own_devices else {}), **resources} or None,
                env={"CUDA_VISIBLE_DEVICES": ",".join(own_devices)},
                dashboard_address=_ANY_LOOPBACK_PORT,
                death_timeout=JOIN_TIMEOUT_S,
                **options,
            )
            self._nannies.append(nanny)
        await asyncio.gather(*(nanny.start() for nanny in self._nannies))

    def work_on_head(self) -> None:
        if not any(map(_is_open, self._nannies)):
            self.start_worker(self.scheduler.address)

    def command_variables(self) -> dict[str, str]:
        return {**self._variables, "DASK_SCHEDULER_ADDRESS": self.scheduler.address}

    def load(self) -> Load:
        return self._call(self._load(), QUESTION_TIMEOUT_S)

    async def _load(self) -> Load:
        scheduler, now = self.scheduler, time.monotonic()
        nodes = self._workers_by_rank()
        held_bytes = sum(worker.nbytes for worker in scheduler.workers.values())
        self._idle_since = {
            rank: self._idle_since.get(rank, now)
            for rank, workers in nodes.items()
            if not scheduler.queued and not any(worker.processing or worker.actors for worker in workers)
        }
        idle_s = {rank: now - self._idle_since[rank] if rank in self._idle_since else None for rank in nodes}
        for_results = math.ceil(held_bytes / (self.settings.memory_bytes * MAX_FILL_AFTER_DRAIN))
        return Load(idle_s, max(self._nodes_for_tasks(), min(for_results, len(nodes))))

    def _nodes_for_tasks(self) -> int:
        scheduler, workers = self.scheduler, self.scheduler.workers.values()
        # Tasks that wait beside idle workers need something that a new node would lack too.
        is_at_rest = all(worker.status.name == "running" and not worker.processing for worker in workers)
        if workers and is_at_rest and not scheduler.queued:
            return 0
        target = scheduler.adaptive_target(target_duration=self.range.pace.backlog_s)
        return math.ceil(target / self._processes) if target > len(workers) else 0

    def _workers_by_rank(self) -> dict[int, list[Any]]:
        """A node has joined once all its processes have."""
        nodes = defaultdict(list)
        for worker in self.scheduler.workers.values():
            rank = str(worker.name).partition("-")[0]
            if rank.isdecimal() and worker.status.name != "init":
                nodes[int(rank)].append(worker)
        self._joined = {rank for rank in nodes if rank in self._joined or len(nodes[rank]) >= self._processes}
        return {rank: nodes[rank] for rank in self._joined}

    def drain(self, ranks: Sequence[int]) -> list[int]:
        return self._call(self._retire(ranks), DRAIN_TIMEOUT_S)

    async def _retire(self, ranks: Sequence[int]) -> list[int]:
        nodes = self._workers_by_rank()
        addresses = [worker.address for rank in ranks for worker in nodes.get(rank, ())]
        await self.scheduler.retire_workers(addresses, close_workers=True)
        staying = self._workers_by_rank()
        return [rank for rank in ranks if rank not in staying]

    def is_alive(self) -> bool:
        return _is_open(self.scheduler) if self.scheduler else any(map(_is_open, self._nannies))

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)  # or the nannies would start others
        for nanny in self._nannies:
            with contextlib.suppress(OSError, TypeError):
                os.kill(nanny.pid, signal.SIGKILL)


def _is_open(server: Any) -> bool:
    return server.status.name not in ("closing", "closed", "failed")
