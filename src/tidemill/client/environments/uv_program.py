"""Runs the pinned uv on the submitter's machine."""

from __future__ import annotations

import os
import re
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


class StaleLockError(ResolveError):
    """uv.lock no longer matches its project."""


class NoSolutionError(ResolveError):
    """No versions satisfy all the requirements."""


# uv's exit code does not tell these apart.
_BY_UV_WORDS = {"needs to be updated": StaleLockError, "No solution found": NoSolutionError}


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
        kind = next((kind for words, kind in _BY_UV_WORDS.items() if words in reason), ResolveError)
        raise kind(reason[-MAX_REASON_CHARS:] or f"{name} exited with code {done.returncode}")
    return done.stdout


def run_uv(words: Sequence[str], folder: Path, variables: Mapping[str, str] | None = None) -> str:
    import uv

    return run_tool([uv.find_uv_bin(), "--no-python-downloads", *words], folder, variables or {})


def login_hints(error: ResolveError) -> str:
    """The lines in which uv says that an index refused the login."""
    return "".join(re.findall(r"\nhint: .*(?:401 Unauthorized|403 Forbidden).*", str(error)))


def uv_platform(platform: str) -> str:
    """The oldest C library of a supported image is that of Amazon Linux 2023."""
    system, _, machine = platform.partition("-")
    return f"{machine}-apple-darwin" if system == "darwin" else f"{machine}-manylinux_2_34"
