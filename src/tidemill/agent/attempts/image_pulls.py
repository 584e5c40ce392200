"""Fetches a job's image to a cloud node, anew for each submission, since a tag may have been pushed again."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import tempfile
from collections.abc import Iterator

from tidemill.agent.attempts.logs import Log
from tidemill.agent.context import CannotStartError, NodeContext
from tidemill.agent.layout import read_note, short_hash
from tidemill.common.filesystem import write_atomically
from tidemill.protocol.messages import Start

PULL_TIMEOUT_S = 3600.0
MEMORY_FOLDER = "/dev/shm"


async def ensure_image(
    start: Start, context: NodeContext, engine: list[str], env: dict[str, str], log: Log
) -> None:
    submission = start.key.job_id.partition(".")[0]
    note = f"{context.layout.pulls}/{short_hash(start.image)}"  # has the last submission that pulled it
    async with context.locks[note]:
        question = [*engine, "image", "inspect", "--format", "{{.Id}}", start.image]
        is_there = await context.spawner.ask(question, env) is not None
        # An image that the pool's setup built or pulled is left as it is, and a digest cannot change.
        if is_there and (read_note(note) in (None, submission) or "@" in start.image):
            return
        log.say(f"pulling {start.image}")
        failure = await _pull(start, context, engine, env)
        if not failure:
            write_atomically(note, submission)
        elif is_there:
            log.say(f"{start.image} could not be pulled again, so the node's older copy is used")
        elif os.strerror(errno.ENOSPC).lower() in failure.lower():
            raise OSError(errno.ENOSPC, "its image does not fit on the node's disk; raise the pool's disk")
        else:
            problem = start.registry_problem
            cause = f"Tidemill could not log in to its registry: {problem}" if problem else failure
            raise CannotStartError(f"its image could not be pulled. {cause}")


async def _pull(start: Start, context: NodeContext, engine: list[str], env: dict[str, str]) -> str:
    """Empty, or why it failed."""
    command = [*engine, "pull", "--quiet", start.image]
    if not start.registry_login:
        return await context.spawner.run(command, env, PULL_TIMEOUT_S)
    with _login_variables(start) as variables:
        failure = await context.spawner.run(command, {**env, **variables}, PULL_TIMEOUT_S)
    # The node's own login may have rights that the controller lacks.
    return failure if failure and await context.spawner.run(command, env, PULL_TIMEOUT_S) else ""


@contextlib.contextmanager
def _login_variables(start: Start) -> Iterator[dict[str, str]]:
    registry = start.image.partition("/")[0]
    with tempfile.TemporaryDirectory(dir=MEMORY_FOLDER) as folder:
        with open(f"{folder}/config.json", "w") as file:
            json.dump({"auths": {registry: {"auth": start.registry_login}}}, file)
        yield {"DOCKER_CONFIG": folder, "REGISTRY_AUTH_FILE": file.name}
