"""Runs the pinned uv on the submitter's machine."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from tidemill.client.environments.declarations.indexes import without_logins
from tidemill.model.errors import InputError

RESOLVE_TIMEOUT_S = 1800.0  # it may have to build packages to learn what they need
MAX_REASON_CHARS = 6000
# These would make uv write to the project, or leave a lock unchecked.
_DROPPED = ("UV_FROZEN", "UV_LOCKED", "UV_PYTHON", "UV_PROJECT", "UV_WORKING_DIR", "UV_SYSTEM_PYTHON")


class ResolveError(InputError):
    """The message is the resolver's own reason."""


def run_tool(argv: Sequence[str], folder: Path, variables: Mapping[str, str]) -> str:
    env = {name: value for name, value in os.environ.items() if name not in _DROPPED} | {**variables}
    name = os.path.basename(argv[0])
    try:
        done = subprocess.run(
            argv,
            cwd=folder,
            env=env | {"NO_COLOR": "1", "UV_NO_WRAP": "1", "GIT_TERMINAL_PROMPT": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=RESOLVE_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise ResolveError(f"{name} gave no answer in {RESOLVE_TIMEOUT_S / 60:g} minutes") from None
    except OSError as error:
        raise ResolveError(f"{argv[0]} cannot be run: {error.strerror}") from None
    if done.returncode:
        reason = without_logins(done.stderr.strip() or done.stdout.strip())
        raise ResolveError(reason[-MAX_REASON_CHARS:] or f"{name} exited with code {done.returncode}")
    return done.stdout


def run_uv(words: Sequence[str], folder: Path, variables: Mapping[str, str] | None = None) -> str:
    import uv

    return run_tool([uv.find_uv_bin(), "--no-python-downloads", *words], folder, variables or {})


def uv_platform(platform: str) -> str:
    """The oldest C library of a supported image is that of Amazon Linux 2023."""
    system, _, machine = platform.partition("-")
    return f"{machine}-apple-darwin" if system == "darwin" else f"{machine}-manylinux_2_34"
