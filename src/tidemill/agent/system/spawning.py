"""Spawns processes and hears of their exit. Only ever used on the event loop's thread."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from typing import Any

from tidemill.agent.system.process_table import PortableSystem

TOOL_TIMEOUT_S = 30.0
MAX_TOOL_OUTPUT_BYTES = 64 << 10
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


class Child:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None  # -N after a signal
        self.exited = asyncio.Event()

    def poll(self) -> int | None:
        pid, status = os.waitpid(self.pid, os.WNOHANG)
        return os.waitstatus_to_exitcode(status) if pid else None

    @property
    def exit_code(self) -> int | None:
        """As a shell would give it: 128+N after a signal."""
        code = self.returncode
        return code if code is None or code >= 0 else 128 - code

    async def wait(self) -> int:
        await self.exited.wait()
        return self.exit_code or 0

    async def exits_within(self, timeout_s: float) -> bool:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self.exited.wait(), timeout_s)
        return self.exited.is_set()

    def signal_group(self, number: int) -> None:
        if not self.exited.is_set():
            with contextlib.suppress(OSError):
                os.killpg(self.pid, number)


class PopenChild(Child):
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        super().__init__(process.pid)
        self.process = process

    def poll(self) -> int | None:
        return self.process.poll()


class Spawner:
    def __init__(self, system: PortableSystem) -> None:
        self.system = system
        self.may_sudo = False  # on a cloud node, where jobs may too
        self._children: list[Child] = []
        self._umask = os.umask(0o077)
        os.umask(self._umask)
        self._nothing = os.open(os.devnull, os.O_RDWR)
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self.reap)

    def spawn(self, argv: Sequence[str], **options: Any) -> PopenChild:
        """Takes Popen's options. The child leads a session, and its streams default to /dev/null."""
        streams = {"stdin": self._nothing, "stdout": self._nothing, "stderr": self._nothing}
        child = PopenChild(subprocess.Popen(argv, **{**streams, "start_new_session": True, **options}))
        self._children.append(child)
        return child

    def spawn_command(
        self,
        argv: Sequence[str],
        env: dict[str, str],
        cwd: str,
        stdout: int,
        stderr: int,
        umask: int | None = None,
    ) -> Child:
        """As `spawn`, at half the cost. Anything unusual, failures included, is left to that."""
        umask = self._umask if umask is None else umask
        if self.system.has_quick_spawn and umask == self._umask:
            streams = [(os.POSIX_SPAWN_DUP2, fd, n) for n, fd in enumerate((self._nothing, stdout, stderr))]
            try:
                os.chdir(cwd)  # which no thread minds, as all the agent's paths are absolute
                program = _find_program(argv[0], env["PATH"])
                pid = os.posix_spawn(
                    program, list(argv), env, file_actions=streams, setsid=True, setsigdef=_IGNORED_BY_PYTHON
                )
                self._children.append(Child(pid))
                return self._children[-1]
            except (OSError, ValueError, NotImplementedError):
                pass
            finally:
                os.chdir("/")
        return self.spawn(argv, env=env, cwd=cwd, stdout=stdout, stderr=stderr, umask=umask)

    def reap(self) -> None:
        for child in self._children.copy():
            child.returncode = child.poll()
            if child.returncode is not None:
                self._children.remove(child)
                child.exited.set()

    async def ask(self, argv: Sequence[str], env: dict[str, str] | None = None) -> str | None:
        """What a tool prints; None if it is missing, fails or hangs."""
        try:
            with tempfile.TemporaryFile() as output:
                child = self.spawn(argv, env=env, stdout=output)
                try:
                    exit_code = await asyncio.wait_for(child.wait(), TOOL_TIMEOUT_S)
                finally:
                    child.signal_group(signal.SIGKILL)
                output.seek(0)
                return None if exit_code else output.read(MAX_TOOL_OUTPUT_BYTES).decode(errors="replace")
        except (OSError, asyncio.TimeoutError):
            return None


def _find_program(name: str, path: str) -> str:
    for folder in () if "/" in name else path.split(":"):
        if os.access(candidate := f"{folder or '.'}/{name}", os.X_OK):
            return candidate
    return name if "/" in name else ""
