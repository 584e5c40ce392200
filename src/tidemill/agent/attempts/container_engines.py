"""Finds Docker or Podman. A rented machine that has neither gets Docker."""

from __future__ import annotations

import os
import shutil

from tidemill.agent.attempts.logs import Log
from tidemill.agent.context import CannotStartError, NodeContext
from tidemill.agent.system import system_packages

SHARED_HOST_CURE = ". Ask the host's admin for Podman, or for a place in the docker group"
# Joining Docker's group would take a new login, and a client under sudo could not be sent signals.
_OPEN_DOCKER = 'systemctl start docker && chown "$1" /var/run/docker.sock'


def is_podman(engine: list[str]) -> bool:
    return os.path.basename(engine[-1]) == "podman"


async def find_engine(context: NodeContext, env: dict[str, str], log: Log) -> list[str]:
    """Docker if its server answers, else Podman."""
    async with context.locks["container engine"]:
        if context.container_engine and not context.is_disposable:
            return context.container_engine
        async with context.locks[system_packages.INSTALL_LOCK]:  # a cancelled job's may still be under way
            docker, podman = (shutil.which(name, path=env["PATH"]) for name in ("docker", "podman"))
        if context.is_disposable and not (docker or podman):
            docker = await _install_docker(context, env, log)
        if docker and await _answers(context, docker, env):
            context.container_engine = [docker]
            return context.container_engine
    if podman:
        return [podman]
    state = "Docker's server does not answer" if docker else "this node has no Docker"
    cure = SHARED_HOST_CURE if context.settings.is_shared else ""
    raise CannotStartError(f"--image needs Docker or Podman, but {state}, and Podman is not installed{cure}")


async def _answers(context: NodeContext, docker: str, env: dict[str, str]) -> bool:
    if await context.spawner.ask([docker, "version"], env) is not None:
        return True
    if not context.is_disposable:
        return False
    await context.spawner.ask(["sudo", "-n", "sh", "-c", _OPEN_DOCKER, "sh", str(os.getuid())])
    return await context.spawner.ask([docker, "version"], env) is not None


async def _install_docker(context: NodeContext, env: dict[str, str], log: Log) -> str | None:
    log.say("installing Docker, as this node's image has no container engine")
    if failure := await system_packages.install(context, apt=["docker.io"], dnf=["docker"]):
        raise CannotStartError(
            f"Docker could not be installed. Give the pool an image that has it. {failure}"
        )
    return shutil.which("docker", path=env["PATH"])
