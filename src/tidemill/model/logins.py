"""How the system's ssh reaches a machine, and where an agent lives on it."""

from __future__ import annotations

import shlex
from dataclasses import dataclass


@dataclass(frozen=True)
class SshLogin:
    destination: str  # as ssh takes it: a name from its config, a host name or an address, after any `user@`
    port: int | None = None
    config_file: str = ""  # an absolute path; empty for the user's own

    @property
    def arguments(self) -> list[str]:
        config = ["-F", self.config_file] if self.config_file else []
        return [*config, *(["-p", str(self.port)] if self.port else []), self.destination]

    def __str__(self) -> str:
        """The command by which a person logs in the same way."""
        return shlex.join(["ssh", *self.arguments])


@dataclass(frozen=True)
class HostTarget:
    """An agent that runs under someone's own login, with no root."""

    login: SshLogin
    directory: str  # the agent's own: absolute, or from the login's home
    python: str = ""  # empty to look for one
    gpus: tuple[str, ...] = ()  # the devices that it may hand out, as nvidia-smi numbers them
