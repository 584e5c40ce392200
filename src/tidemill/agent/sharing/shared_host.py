"""Keeps attempts off the GPUs and the ports that others on the host are using."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import math
import os
import pwd
import socket
import time
from dataclasses import dataclass, field

from tidemill.agent.context import NodeContext
from tidemill.agent.sharing.host_locks import HostLocks
from tidemill.agent.sharing.nvidia_smi import Gpu, GpuProcess, read_gpus
from tidemill.agent.system.process_trees import ProcessTree
from tidemill.common.attempt_key import AttemptKey
from tidemill.common.formatting import describe_bytes
from tidemill.protocol.messages import BusyGpu, CheckGpus, GpuReport, Start

# These keep a context open on an idle GPU.
IDLE_PROGRAMS = ("gnome-remote-desktop-daemon", "nvidia-cuda-mps-server")
# A desktop takes less. More shows a process that draws, or one that a container hides.
MAX_IDLE_BYTES = 2 << 30
FRESH_S = 1.0
# The driver frees a dead process's memory a moment late.
SETTLE_S = 2.0
# While a GPU is busy, it is looked at as often as this share of a core allows.
POLL_CPU_SHARE = 0.006
LEAST_POLL_S, LONGEST_POLL_S = 3.0, 60.0
ANOTHER_TIDEMILL = "another Tidemill's job has it"


class TakenError(Exception):
    """Somebody else came first. Its text is for the user."""


@dataclass
class _Holder:
    tree: ProcessTree
    locks: list[str] = field(default_factory=list)
    is_running: bool = False  # its command is


class SharedHost:
    """It does nothing on a machine that is not shared."""

    def __init__(self, context: NodeContext) -> None:
        self._context = context
        self._locks = HostLocks()
        self._holders: dict[AttemptKey, _Holder] = {}
        self._gpus: list[Gpu] | None = None  # with only other people's processes
        self._read_at = -math.inf  # when that reading began
        self._released_at = -math.inf
        self._reading = asyncio.Lock()
        self._reported: list[BusyGpu] = []
        self._poll_s, self._poll_at = LEAST_POLL_S, math.inf
        self._tasks: set[asyncio.Task[None]] = set()

    async def take(self, start: Start, tree: ProcessTree) -> None:
        """Before the attempt is prepared. Raises TakenError. Release it in any case."""
        if not (self._context.settings.is_shared and (start.gpu_devices or start.master_port)):
            return
        holder = self._holders[start.key] = _Holder(tree)
        await self._check(start)
        names = [self._lock_name(index) for index in start.gpu_devices]
        for name in [*names, f"port-{start.master_port}"] if start.master_port else names:
            if not self._locks.take(name):
                self._report()
                raise TakenError(
                    f"another Tidemill's job took its {'GPU' if name in names else 'port'} first"
                )
            holder.locks.append(name)

    async def confirm(self, start: Start) -> None:
        """Just before its command. A build takes minutes, and only Tidemills heed the locks."""
        if holder := self._holders.get(start.key):
            await self._check(start)
            holder.is_running = True

    def release(self, key: AttemptKey) -> None:
        if holder := self._holders.pop(key, None):
            for name in holder.locks:
                self._locks.release(name)
            if holder.is_running:
                self._released_at = time.monotonic()

    def answer(self, check: CheckGpus) -> None:
        if check.looks:
            self.report_soon(check.number)
        else:
            self._context.tell(GpuReport(self._reported, check.number))

    def report_soon(self, number: int = 0) -> None:
        """Tells the present controller what is busy, as of now."""
        controller, asked_at = self._context.controller, time.monotonic()

        async def report() -> None:
            await self._read(asked_at)
            if controller is self._context.controller:
                self._report(number)

        task = asyncio.create_task(report())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def tick(self) -> None:
        """Free GPUs need no watching: the controller asks before it uses one."""
        if self._reported and self._context.controller and time.monotonic() >= self._poll_at:
            self._poll_at = math.inf
            self.report_soon()

    async def _check(self, start: Start) -> None:
        if start.master_port and _is_listened_on(start.master_port):
            raise TakenError(f"another program has its port, {start.master_port}")
        if start.gpu_devices:
            await self._read(time.monotonic() - FRESH_S)
            if taken := [each for each in self._busy() if each.index in start.gpu_devices]:
                self._report()
                raise TakenError(f"GPU {taken[0].name} is not free: {taken[0].detail}")

    def _report(self, number: int = 0) -> None:
        self._reported, self._poll_at = self._busy(), time.monotonic() + self._poll_s
        self._context.tell(GpuReport(self._reported, number))

    async def _read(self, not_before: float) -> None:
        async with self._reading:
            if self._read_at < not_before and self._context.gpus:
                await self._read_once()
                if self._read_at - self._released_at < SETTLE_S and self._has_newly_busy_gpu():
                    await asyncio.sleep(SETTLE_S)
                    await self._read_once()

    def _has_newly_busy_gpu(self) -> bool:
        return not {each.index for each in self._busy()} <= {each.index for each in self._reported}

    async def _read_once(self) -> None:
        began, cpu_s, own_pids = time.monotonic(), _children_cpu_s(), self._own_pids()
        gpus = await read_gpus(self._context.spawner, self._context.base_env)
        own_pids |= self._own_pids()
        for gpu in gpus or ():
            gpu.processes = [
                p for p in gpu.processes if p.pid not in own_pids and p.program not in IDLE_PROGRAMS
            ]
        self._gpus, self._read_at = gpus, began
        # A job that ended meanwhile counts among the children too.
        cost_s = min(_children_cpu_s() - cpu_s, 2 * (time.monotonic() - began))
        self._poll_s = min(max(cost_s / POLL_CPU_SHARE, LEAST_POLL_S), LONGEST_POLL_S)

    def _own_pids(self) -> set[int]:
        trees = [holder.tree for holder in self._holders.values() if holder.tree.has_spawned]
        table = self._context.system.read_table() if trees else None
        return {pid for tree in trees for pid in tree.pids(table)}

    def _find(self, index: int) -> Gpu | None:
        names = self._context.gpus[index : index + 1]
        return next((gpu for gpu in self._gpus or () if gpu.index in names or gpu.uuid in names), None)

    def _lock_name(self, index: int) -> str:
        gpu = self._find(index)
        return gpu.uuid if gpu else f"GPU-{index}"

    def _busy(self) -> list[BusyGpu]:
        causes = ((index, name, self._why_busy(index)) for index, name in enumerate(self._context.gpus))
        return [BusyGpu(*each) for each in causes if each[2]]

    def _why_busy(self, index: int) -> str:
        gpu = self._find(index)
        if gpu is None:
            return "nvidia-smi fails" if self._gpus is None else "nvidia-smi does not list it"
        if self._locks.is_anothers(gpu.uuid):
            return ANOTHER_TIDEMILL
        if gpu.processes:
            return _describe(gpu.processes[0])
        is_ours = any(holder.is_running and gpu.uuid in holder.locks for holder in self._holders.values())
        if gpu.used_bytes > MAX_IDLE_BYTES and not is_ours:
            return f"another process uses {describe_bytes(gpu.used_bytes)} of it"
        return ""


def _describe(process: GpuProcess) -> str:
    owner = ""
    with contextlib.suppress(OSError, KeyError):
        owner = f"of {pwd.getpwuid(os.stat(f'/proc/{process.pid}').st_uid).pw_name}"
    words = [process.program[:60], f"pid {process.pid}" if process.pid else "", owner]
    known = ", ".join(word for word in words if word and word.isprintable())
    return f"another process uses it ({known})" if known else "another process uses it"


def _children_cpu_s() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _is_listened_on(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", port))
        except OSError as error:
            return error.errno == errno.EADDRINUSE
    return False
