"""Fetches a job's image to a cloud node, anew for each submission, since a tag may have been pushed again."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import json
import os
import signal
import tempfile
from collections.abc import Iterator

from tidemill.agent.attempts.container_engines import NoEngineError
from tidemill.agent.attempts.logs import Log
from tidemill.agent.attempts.setups import mark_done
from tidemill.agent.context import NodeContext
from tidemill.agent.layout import short_hash
from tidemill.protocol.messages import Start

PULL_TIMEOUT_S = 3600.0
SHOWN_OUTPUT_BYTES = 300
MEMORY_FOLDER = "/dev/shm"


class ImagePull:
    def __init__(
        self, start: Start, context: NodeContext, engine: list[str], env: dict[str, str], log: Log
    ) -> None:
        self._start = start
        self._context = context
        self._engine = engine
        self._env = env
        self._log = log
        # It holds the last submission for which the image was pulled.
        self._note = f"{context.layout.pulls}/{short_hash(start.image)}"

    async def ensure(self) -> None:
        submission = self._start.key.job_id.partition(".")[0]
        async with self._context.setup_locks.setdefault(self._note, asyncio.Lock()):
            pulled_for = self._pulled_for()
            question = [*self._engine, "image", "inspect", "--format", "{{.Id}}", self._start.image]
            is_there = await self._context.spawner.ask(question, self._env) is not None
            # An image that the pool's setup built or pulled is left as it is, and a digest cannot change.
            if is_there and (pulled_for in (None, submission) or "@" in self._start.image):
                return
            failure = await self._pull()
            if failure and not is_there:
                raise self._error(failure)
            if failure:
                self._log.say(
                    f"{self._start.image} could not be pulled again, so the node's older copy is used"
                )
            else:
                mark_done(self._note, submission)

    def _pulled_for(self) -> str | None:
        with contextlib.suppress(FileNotFoundError), open(self._note) as file:
            return file.read()
        return None

    async def _pull(self) -> str:
        """Empty, or why it failed."""
        self._log.say(f"pulling {self._start.image}")
        if not self._start.registry_login:
            return await self._run({})
        with self._login_variables() as variables:
            failure = await self._run(variables)
        # The node's own login may have rights that the controller lacks.
        return failure if failure and await self._run({}) else ""

    @contextlib.contextmanager
    def _login_variables(self) -> Iterator[dict[str, str]]:
        registry = self._start.image.partition("/")[0]
        with tempfile.TemporaryDirectory(dir=MEMORY_FOLDER) as folder:
            with open(f"{folder}/config.json", "w") as file:
                json.dump({"auths": {registry: {"auth": self._start.registry_login}}}, file)
            yield {"DOCKER_CONFIG": folder, "REGISTRY_AUTH_FILE": file.name}

    async def _run(self, variables: dict[str, str]) -> str:
        command = [*self._engine, "pull", "--quiet", self._start.image]
        with tempfile.TemporaryFile() as errors:
            child = self._context.spawner.spawn(command, env={**self._env, **variables}, stderr=errors)
            try:
                if not await child.exits_within(PULL_TIMEOUT_S):
                    return f"it took more than {PULL_TIMEOUT_S:g}s"
            finally:
                child.signal_group(signal.SIGKILL)
            errors.seek(0)
            output = errors.read()[-SHOWN_OUTPUT_BYTES:].decode(errors="replace").strip()
        return (output or f"exit code {child.exit_code}") if child.exit_code else ""

    def _error(self, failure: str) -> Exception:
        if os.strerror(errno.ENOSPC).lower() in failure.lower():
            return OSError(errno.ENOSPC, "its image does not fit on the node's disk; raise the pool's disk")
        problem = self._start.registry_problem
        cause = f"Tidemill could not log in to its registry: {problem}" if problem else failure
        return NoEngineError(f"its image could not be pulled. {cause}")
