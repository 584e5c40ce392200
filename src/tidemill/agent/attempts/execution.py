"""Gets one attempt ready, and runs its setup and its command. `attempt` decides when and how it ends."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import functools
import json
import os
import signal
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tidemill.agent.attempts import setups
from tidemill.agent.attempts.containers import Container
from tidemill.agent.attempts.engine_support import unpack_runner
from tidemill.agent.attempts.environment import job_environment
from tidemill.agent.attempts.journal import AttemptRecord
from tidemill.agent.attempts.logs import Log
from tidemill.agent.builds import redirects
from tidemill.agent.builds.installer import BuildError
from tidemill.agent.builds.job_build import JobBuild
from tidemill.agent.context import CannotStartError, NodeContext
from tidemill.agent.inputs.attempt_inputs import AttemptInputs
from tidemill.agent.system import python_tools
from tidemill.agent.system.kept_mounts import check_mounts
from tidemill.agent.system.process_trees import ProcessTree
from tidemill.agent.system.spawning import EXIT_CANNOT_RUN, EXIT_NOT_FOUND, Child
from tidemill.common.records import from_peer
from tidemill.protocol.messages import Start
from tidemill.protocol.recipes import CREDENTIALS, Recipe
from tidemill.protocol.wire import LogsGrew

if TYPE_CHECKING:
    from tidemill.agent.debugging.console import Console

# A command that ends sooner than this never has its pipes watched, or its start synced by itself.
BRIEF_COMMAND_S = 0.01
ANNOUNCE_LOGS_EVERY_S = 0.02
# After a normal exit, helpers such as `tee` get this long to finish by themselves.
LINGER_S = 0.3


@functools.lru_cache(maxsize=1)  # for the next member of an array
def _recipe_from(text: str) -> Recipe:
    return from_peer(Recipe, json.loads(text or "{}"))


def _with_variables(env: dict[str, str], variables: dict[str, str]) -> dict[str, str]:
    """The bin of a $TIDEMILL_ENV among them leads PATH."""
    if "TIDEMILL_ENV" in variables:
        return {**env, **variables, "PATH": f"{variables['TIDEMILL_ENV']}/bin:{env['PATH']}"}
    return {**env, **variables} if variables else env


class Execution:
    def __init__(self, start: Start, record: AttemptRecord, context: NodeContext) -> None:
        self._recipe = _recipe_from(start.environment)
        # The logins to indexes are for the build alone.
        self._logins: dict[str, str] = {}
        if start.environment and CREDENTIALS in start.secrets:
            secrets = dict(start.secrets)
            self._logins = json.loads(secrets.pop(CREDENTIALS))
            start = replace(start, secrets=secrets)
        self.start = start
        self.record = record
        self.context = context
        self._loop = asyncio.get_running_loop()
        self.workspace = context.workspaces.take(start)
        self.tree = ProcessTree(context.spawner, record.mark)
        self.container = Container(start, context, f"tidemill-{record.mark:x}") if start.image else None
        volumes = self.container.read_only_volumes if self.container else None
        self.inputs = AttemptInputs(start, context, self.workspace, volumes) if start.inputs else None
        self.stdout, self.stderr = self._log("stdout"), self._log("stderr")
        self.console: Console | None = None
        if start.interactive:
            from tidemill.agent.debugging import console

            self.console = console.Console(self.stdout, self.stderr)
        self.folder = start.in_place or self.workspace.copy
        self.env: dict[str, str] = {}
        self.child: Child | None = None  # the latest
        self.spawn_failure = ""
        self.setup_failure = ""
        self.control_file = f"{self.workspace.root}/control/ranks.json" if start.engine else ""
        self.needs_build = bool(start.setup or self._recipe.key)
        self._build_folder = f"{self.workspace.root}/.environment"
        self._build: JobBuild | None = None
        self.variables: dict[str, str] = {}  # those that lead the job to its environment
        self.node_memory_bytes: int | None = None  # as in `Totals`
        self._filling: asyncio.Future[None] | None = None
        self._announcement: asyncio.TimerHandle | None = None

    def _log(self, stream: str) -> Log:
        context = self.context
        path = context.layout.log(self.start.key, stream)
        return Log(
            path, context.settings.max_log_bytes, self._on_log_growth, context.storage.drop_spare_space
        )

    def _on_log_growth(self) -> None:
        if self.console:
            self.console.notify()
        if self._announcement is None:
            self._announcement = self._loop.call_later(ANNOUNCE_LOGS_EVERY_S, self.announce_logs)

    def announce_logs(self) -> None:
        self._announcement = None
        if (self.stdout.size or self.stderr.size) and not self.record.outcome:
            self.context.tell(LogsGrew(self.start.key, self.stdout.size, self.stderr.size))

    def watch_logs(self) -> None:
        self.stdout.watch()
        self.stderr.watch()

    async def prepare(self) -> None:
        start, context, workspace = self.start, self.context, self.workspace
        if start.in_place and not os.path.isdir(start.in_place):
            raise CannotStartError(f"the folder {start.in_place} does not exist on this node")
        if start.hold and not start.in_place:
            self.folder = context.layout.hold(
                start.user, start.hold, start.key.rank, owns_machine=context.owns_machine
            )
            os.makedirs(self.folder, exist_ok=True)
        if not workspace.is_filled:
            await self._fill()
        scratch = context.short_paths.shorten(workspace.scratch)
        own = {
            "PWD": self.folder,
            "TIDEMILL_SCRATCH": scratch,
            "TIDEMILL_CHECKPOINT": workspace.checkpoint,
            "TIDEMILL_ENV": context.layout.plain_env,
        }
        if "TMPDIR" not in start.env and "TMPDIR" not in start.secrets:
            own["TMPDIR"] = scratch
        mounts = [scratch, workspace.checkpoint, context.layout.plain_env]
        if self.needs_build:
            os.mkdir(self._build_folder)
            mounts[2:] = context.layout.envs, self._build_folder
        if start.engine:
            own["TIDEMILL_CONTROL"] = self.control_file
            os.mkdir(os.path.dirname(self.control_file))
            mounts += [os.path.dirname(self.control_file), context.layout.engines]
        self.env = job_environment(start, context, own)
        self._redirect()
        if not self._recipe.key:  # a built environment has its own
            await python_tools.install_for_job(context, start, self.folder, self.stderr.say)
        if self.container:
            await self.container.prepare(self.folder, mounts, own, self.stderr)
            self.record.container = [*self.container.engine, self.container.name]
            context.record(start.key, self.record)
            context.cutoff.watch(self.record.mark, self.record.container)

    async def _fill(self) -> None:
        workspace, storage, checkpoint = self.workspace, self.context.storage, self.start.checkpoint
        if not checkpoint and workspace.is_small(storage):
            workspace.fill(storage, self.folder, "")
        else:
            self._filling = self._loop.run_in_executor(None, workspace.fill, storage, self.folder, checkpoint)
            await asyncio.shield(self._filling)

    def _redirect(self) -> None:
        recipe = self._recipe
        if recipe.workdir:
            self.env.update(redirects.moved_search_paths(self.env, recipe.workdir, self.folder))
        if recipe.has_editables and not recipe.key:
            hooks = self.context.builds.hooks
            self.env.update(redirects.redirect_imports(self.env, hooks, recipe.workdir, self.folder))

    async def run_setup(self) -> int:
        """Builds its environment and runs its setup, as far as this node has not done so before."""
        start, workspace = self.start, self.workspace
        if start.engine:
            unpack_runner(self.context.layout)
        if self.inputs:
            start = replace(start, setup_key=start.setup_key + self.inputs.setup_key)
            await self.inputs.place(for_setup=True)
        arguments = self.context, self._build_folder, self._run_build_step, self.stderr.say
        self._build = JobBuild(start, self._recipe, *arguments)
        try:
            entries = None if start.in_place else workspace.given
            self.variables = await self._build.make(self.folder, entries, self.env)
        except BuildError as error:
            self.setup_failure = str(error)
            return error.exit_code
        if self._build.has_touched_sources:  # what the build wrote is no output
            await asyncio.to_thread(workspace.take_baseline)
        if start.setup:
            check_mounts(self.context)  # it is not run again after a restart
        self.env = _with_variables(self.env, self.variables)
        return 0

    async def _run_build_step(self, argv: Sequence[str], variables: dict[str, str]) -> int:
        return await self._run(argv, self.stderr, variables, self._logins)

    @property
    def has_run_setup(self) -> bool:
        return bool(self._build and self._build.has_run_setup)

    def release_builds(self) -> None:
        """Once its processes have ended."""
        if self._build:
            self._build.release()

    async def run_command(self) -> int:
        argv = self.start.argv
        if self.start.engine:
            python = "python" if self.container else setups.find_python(self.env) or "python"
            argv = [python, unpack_runner(self.context.layout), self.start.engine, "--", *argv]
        if self.console:
            return await self._run_on_console(argv, self.console)
        return await self._run(argv, self.stdout, self.variables if self.container else {}, {})

    async def _run_on_console(self, argv: Sequence[str], console: Console) -> int:
        self.watch_logs()
        self.child = None
        options = await console.open()
        self.context.journal.sync()
        own = {"TERM": console.terminal} if console.terminal else {}

        def spawn() -> Child:
            if self.container:
                return self.container.spawn_attached(argv, {**self.variables, **own}, bool(own), **options)
            return self.spawn_in(self.tree, argv, env={**self.env, **own}, cwd=self.folder, **options)

        return await self._spawn_and_wait(argv[0], spawn, console.begin)

    def spawn_in(self, tree: ProcessTree, argv: Sequence[str], **options: Any) -> Child:
        """With the submitter's umask. Takes Popen's options."""
        return tree.spawn(argv, umask=-1 if self.start.umask is None else self.start.umask, **options)

    async def _run(
        self, argv: Sequence[str], stdout: Log, variables: dict[str, str], secrets: dict[str, str]
    ) -> int:
        if self.container:  # which outlives a power cut, and must then be found
            self.context.journal.sync()
        self.context.journal.flush()
        streams = {"stdout": stdout.write_end(), "stderr": self.stderr.write_end()}
        self.child = None

        def spawn() -> Child:
            if self.container:
                return self.container.spawn(argv, variables, secrets, (), **streams)
            env = _with_variables(self.env, {**variables, **secrets})
            return self.tree.spawn_command(argv, env=env, cwd=self.folder, **streams, umask=self.start.umask)

        watching = self._loop.call_later(BRIEF_COMMAND_S, self._on_command_lasting)
        try:
            return await self._spawn_and_wait(argv[0], spawn)
        finally:
            watching.cancel()

    async def _spawn_and_wait(
        self, program: str, spawn: Callable[[], Child], on_spawned: Callable[[], None] = lambda: None
    ) -> int:
        self.context.cutoff.check()
        try:
            self.child = spawn()
        except OSError as error:
            return self._explain_spawn_failure(program, error)
        on_spawned()
        exit_code = await self.child.wait()
        self.context.cutoff.check()  # a shell whose children the watchdog killed may well exit with 0
        return exit_code

    def _on_command_lasting(self) -> None:
        """A start that a power cut erases is sent again, so nothing is heard of one that is not synced."""
        with contextlib.suppress(OSError):  # the next tick tries again, and logs it
            self.context.journal.sync()
        self.watch_logs()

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
        if self.console:
            self.console.note_ending()
            if self.child and self.start.idle_expiry_s is not None:
                self.child.signal_group(signal.SIGHUP)  # a shell ignores SIGTERM
        if self._filling:
            self.workspace.is_abandoned = not self._filling.done()
            with contextlib.suppress(Exception):
                await self._filling
        if self.container and self.container.client:
            self.watch_logs()
            self.tree.shorten_grace(grace_s)
            await self.container.end(self.tree)
        if not self.tree.has_spawned:
            return []
        if self.child and self.tree.is_surely_gone_with(self.child):
            self.workspace.may_be_in_use = not self.context.system.surely_all_marked_since(self.child.pid)
            return []
        self.watch_logs()
        return await self.tree.end(grace_s, LINGER_S if may_linger else 0.0)
