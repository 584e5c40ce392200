"""Gives a stock image what a cluster file takes for granted: `python`, a `pip` that may install, and venv."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from tidemill.common.filesystem import write_atomically
from tidemill.common.package_manager import INSTALL_TIMEOUT_S, WAIT_FOR_LOCKS, install_script
from tidemill.integrations.ray.node import NodeError, say

# It goes just before the system's folder, so that whatever else the user puts on the PATH comes first.
_PATH_LINES = """\
if [[ :$PATH: != *:{own}:* ]]; then  # added by Tidemill
    PATH=:$PATH:; PATH=${{PATH/":{system}:"/:{own}:{system}:}}; PATH=${{PATH:1:-1}}
fi
"""


def prepare(folder: Path) -> None:
    """An image that has Ray, or a Python environment of its own, keeps its PATH."""
    if shutil.which("dpkg") and shutil.which("sudo"):  # a new machine may still be updating itself
        subprocess.run(["sudo", "-n", sys.executable, "-ISc", WAIT_FOR_LOCKS])
    if shutil.which("ray") or sys.prefix != "/usr":
        return
    system = os.path.dirname(shutil.which("pip") or sys.executable)
    if not find_spec("ensurepip"):
        say("installing pip and venv, as this node's image lacks them")
        script = install_script(["--no-install-recommends", "python3-venv", "python3-pip"], ["python3-pip"])
        subprocess.run(["sudo", "-n", "timeout", str(INSTALL_TIMEOUT_S), "sh", "-c", script])
    environment = folder / "env"
    if subprocess.run([sys.executable, "-m", "venv", "--system-site-packages", str(environment)]).returncode:
        raise NodeError(
            "no Python environment could be made. Let the node reach its package repositories, or set "
            "ImageId to an image that has Ray."
        )
    # At the top, as Ubuntu's .bashrc stops early in a shell that is not interactive.
    bashrc = Path("~/.bashrc").expanduser().resolve()
    lines = _PATH_LINES.format(own=shlex.quote(str(environment / "bin")), system=system).encode()
    before = bashrc.read_bytes() if bashrc.exists() else b""
    if lines not in before:
        write_atomically(bashrc, lines + before, mode=0o644)
    say(f"`python` and `pip` are those of {environment}")
