"""Settles which value each of a job's variables gets, when several options name it."""

from __future__ import annotations

import os
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tidemill.config.value_types import BadValue
from tidemill.inputs.names import shown


@dataclass
class Variables:
    env: dict[str, str] = field(default_factory=dict)
    # None stands for a value that is taken from the submitter's environment at the submit.
    secrets: dict[str, str | None] = field(default_factory=dict, repr=False)
    files: list[Path] = field(default_factory=list)  # the dotenv files, resolved

    def take(self, options: dict[str, Any], folders: Sequence[Path]) -> None:
        """Moves the variables out of checked options, over earlier ones. Files are sought in `folders`."""
        for typed in options.pop("env_files", ()):
            from tidemill.config.jobs.dotenv_file import read_dotenv

            path = find_file(typed, folders, "env_file")
            self.files.append(path.resolve())
            for name, value in read_dotenv(path).items():
                self._set_secret(name, value)
        env, secrets = options.pop("env", {}), options.pop("secrets", ())
        refuse_shown_secrets(secrets, env)
        for name in secrets:
            self._set_secret(name, None)
        for name, value in env.items():
            self.secrets.pop(name, None)
            self.env[name] = value

    def _set_secret(self, name: str, value: str | None) -> None:
        self.env.pop(name, None)
        self.secrets[name] = value


def refuse_shown_secrets(secrets: Sequence[str], env: Container[str]) -> None:
    for name in secrets:
        if name in env:
            raise BadValue(
                f"{shown(name)} is also given with `env`, where it would show. Keep one.", "secret"
            )


def find_file(typed: str, folders: Sequence[Path], option: str) -> Path:
    places = [folder / os.path.expanduser(typed) for folder in folders]
    path = next((place for place in places if os.path.exists(place) and not os.path.isdir(place)), None)
    if path is None:
        raise BadValue(f"there is no file {places[0]}. Check the path.", option)
    return path
