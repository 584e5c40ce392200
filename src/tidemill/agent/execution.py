"""Gets one attempt ready, and runs its setup and its command. `attempt` decides when and how it ends."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
from collections.abc import Sequence

from tidemill.agent import setups
from tidemill.agent.containers import Container
from tidemill.agent.context import Context
from tidemill.agent.engine_support import unpack_runner
from tidemill.agent.environment import job_environment
from tidemill.agent.journal import Record
from tidemill.agent.layout import remove_tree, short_hash
from tidemill.agent.logs import Log
from tidemill.agent.processes import Child
from tidemill.agent.trees import Tree
from tidemill.protocol.messages import Start
from tidemill.protocol.wire import LogsGrew

EXIT_CANNOT_RUN = 126
EXIT_NOT_FOUND = 127
# A command that ends sooner than this never has its pipes watched.
WATCH_LOGS_AFTER_S = 0.01
ANNOUNCE_LOGS_EVERY_S = 0.02
# After a normal exit, helpers such as `tee` get this long to finish by themselves.
LINGER_S = 0.3


class CannotStartError(Exception):
    pass


class Execution:
    def __init__(self, start: Start, record: Record, context: Context) -> None:
        self._start = start
        self._record = record
        self._context = context
        self._loop = asyncio.get_running_loop()
        self.workspace = context.workspaces.take(start)
        self.tree = Tree(context.spawner, record.mark)
        self.container = Container(start, context, f"tidemill-{record.mark:x}") if start.image else None
        self.stdout, self.stderr = self._log("stdout"), self._log("stderr")
        self.folder = start.in_place or self.workspace.copy
        self.env: dict[str, str] = {}
        self.child: Child | None = None  # the latest
        self.spawn_failure = ""
        self.control_file = f"{self.workspace.root}/control/ranks.json" if start.engine else ""
        self._env_folder = context.layout.plain_env
        self._filling: asyncio.Future[None] | None = None
        self._announcement: asyncio.TimerHandle | None = None

    def _log(self, stream: str) -> Log:
        context = self._context
        path = context.layout.log(self._start.key, stream)
        return Log(path, context.settings.max_log_bytes, self._on_log_growth, context.storage.drop_ballast)

    def _on_log_growth(self) -> None:
        if self._announcement is None:
            self._announcement = self._loop.call_later(ANNOUNCE_LOGS_EVERY_S, self.announce_logs)

    def announce_logs(self) -> None:
        self._announcement = None
        if (self.stdout.size or self.stderr.size) and not self._record.outcome:
            self._context.tell(LogsGrew(self._start.key, self.stdout.size, self.stderr.size))

    def watch_logs(self) -> None:
        self.stdout.watch()
        self.stderr.watch()

    async def prepare(self) -> None:
        start, context, workspace = self._start, self._context, self.workspace
        if start.in_place and not os.path.isdir(start.in_place):
            raise CannotStartError(f"the folder {start.in_place} does not exist on this node")
        if start.hold and not start.in_place:
            self.folder = context.layout.hold(
                start.user, start.hold, start.key.rank, is_cloud=context.is_cloud
            )
            os.makedirs(self.folder, exist_ok=True)
        if not workspace.is_filled:
            await self._fill()
        if start.setup:
            name = short_hash(start.setup, start.setup_key, start.image, start.user, start.path)
            self._env_folder = f"{context.layout.envs}/{name}"
        own = {
            "PWD": self.folder,
            "TIDEMILL_SCRATCH": workspace.scratch,
            "TIDEMILL_CHECKPOINT": workspace.checkpoint,
            "TIDEMILL_ENV": self._env_folder,
        }
        mounts = [workspace.scratch, workspace.checkpoint, self._env_folder]
        if start.engine:
            own["TIDEMILL_CONTROL"] = self.control_file
            os.mkdir(os.path.dirname(self.control_file))
            mounts += [os.path.dirname(self.control_file), context.layout.engines]
        self.env = job_environment(start, context, own)
        if self.container:
            await self.container.prepare(self.folder, mounts, own, self.stderr)
            self._record.container = [*self.container.engine, self.container.name]
            context.record(start.key, self._record)

    async def _fill(self) -> None:
        storage, checkpoint = self._context.storage, self._start.checkpoint
        if not checkpoint and self.workspace.is_small(storage):
            self.workspace.fill(storage, self.folder, "")
        else:
            self._filling = self._loop.run_in_executor(
                None, self.workspace.fill, storage, self.folder, checkpoint
            )
            await asyncio.shield(self._filling)

    async def run_setup(self) -> int:
        """Does nothing if this node has run the same setup. While another attempt runs it, waits."""
        done = f"{self._env_folder}.done"
        async with self._context.setup_locks.setdefault(done, asyncio.Lock()):
            if os.path.exists(done):
                return 0
            await asyncio.to_thread(remove_tree, self._env_folder)
            os.makedirs(f"{self._env_folder}/bin", exist_ok=True)
            try:
                exit_code = await self._install()
            except asyncio.CancelledError:
                await self.end_processes(0.0)  # before the next attempt may use the same folder
                raise
            if not exit_code:
                setups.mark_done(done)
                await asyncio.to_thread(self.workspace.take_baseline)
            return exit_code

    async def _install(self) -> int:
        script = self._start.setup
        if self._start.engine:
            unpack_runner(self._context.layout)
        python = None if self.container else setups.find_python(self.env)
        if python:
            command = setups.make_env_command(
                python, self._env_folder, script, is_cloud=self._context.is_cloud
            )
            if await self._run(command, self.stderr):
                self.stderr.say("could not make a Python environment; the setup runs without one")
        return await self._run(setups.script_command(script, may_use_bash=not self.container), self.stderr)

    async def run_command(self) -> int:
        argv = self._start.argv
        if self._start.engine:
            python = "python" if self.container else setups.find_python(self.env) or "python"
            argv = [python, unpack_runner(self._context.layout), self._start.engine, "--", *argv]
        return await self._run(argv, self.stdout)

    async def _run(self, argv: Sequence[str], stdout: Log) -> int:
        self._context.journal.sync()
        streams = {"stdout": stdout.inlet(), "stderr": self.stderr.inlet()}
        self.child = None
        try:
            if self.container:
                self.child = self.container.spawn(argv, **streams)
            else:
                self.child = self.tree.spawn_command(
                    argv, self.env, self.folder, **streams, umask=self._start.umask
                )
        except OSError as error:
            return self._explain_spawn_failure(argv[0], error)
        watching = self._loop.call_later(WATCH_LOGS_AFTER_S, self.watch_logs)
        try:
            return await self.child.wait()
        finally:
            watching.cancel()

    def _explain_spawn_failure(self, program: str, error: OSError) -> int:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN):
            raise error
        exit_code, cause = EXIT_CANNOT_RUN, f"cannot be run: {error.strerror}"
        if error.errno in (errno.ENOENT, errno.ENOTDIR):
            exit_code, cause = EXIT_NOT_FOUND, f"command not found (PATH is {self.env['PATH']:.500})"
            if "/" in program:
                exists = os.path.exists(os.path.join(self.folder, program))
                cause = "the interpreter on its first line was not found" if exists else "no such file"
        elif error.errno == errno.ENOEXEC:
            cause += "; a script needs a first line such as #!/bin/sh"
        self.spawn_failure = f"{program:.200}: {cause}"
        self.stderr.say(self.spawn_failure)
        return exit_code

    async def end_processes(self, grace_s: float, *, may_linger: bool = False) -> list[int]:
        """Returns any that would not die."""
        if self._filling:
            self.workspace.is_abandoned = not self._filling.done()
            with contextlib.suppress(Exception):
                await self._filling
        if self.container and self.container.client:
            self.watch_logs()
            self.tree.hasten(grace_s)
            await self.container.end(self.tree)
        if not self.tree.has_spawned or (self.child and self.tree.is_surely_gone_with(self.child)):
            return []
        self.watch_logs()
        return await self.tree.end(grace_s, LINGER_S if may_linger else 0.0)
