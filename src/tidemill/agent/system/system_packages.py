"""Installs what a rented machine's image lacks, with apt or dnf."""

from __future__ import annotations

import asyncio
import glob
import os
import shlex
import shutil
import sys
from collections.abc import Callable

from tidemill.agent.context import NodeContext
from tidemill.common.package_manager import INSTALL_TIMEOUT_S, WAIT_FOR_LOCKS, install_script

INSTALL_LOCK = "system packages"  # among the node's locks

# It is last on the PATH, so it runs only where there is no pip, or where a shell remembers its path.
_PIP_ON_FIRST_USE = """#!/bin/sh
python="${{0%/*}}/python"
if ! "$python" -c 'import pip' 2>/dev/null; then
    echo "tidemill: installing pip, as this node's image has none" >&2
    sudo -n flock {lock} sh -c {script} </dev/null >&2
fi
exec "$python" -m pip "$@"
"""
PIP_PACKAGE = "python3-pip"


def offer_pip(folder: str) -> None:
    """Writes a `pip` that installs the real one. The folder must hold a `python`."""
    script = install_script(["--no-install-recommends", PIP_PACKAGE], [PIP_PACKAGE])
    for name in ("pip", "pip3"):
        with open(f"{folder}/{name}", "w") as file:
            file.write(_PIP_ON_FIRST_USE.format(lock=shlex.quote(folder), script=shlex.quote(script)))
        os.chmod(file.name, 0o755)


def has_compiler() -> bool:
    return bool(shutil.which("g++") and glob.glob("/usr/include/python3*/Python.h"))


async def add_compiler(context: NodeContext, say: Callable[[str], None]) -> bool:
    """For C and C++, which the stock images lack. Returns whether that succeeded."""
    say("installing a compiler and Python's headers, as this node's image lacks them, to build again")
    apt, dnf = ["--no-install-recommends", "g++", "make", "python3-dev"], ["gcc-c++", "make", "python3-devel"]
    if failure := await install(context, apt=apt, dnf=dnf):
        say(f"the compiler could not be installed: {failure}")
    return not failure


async def wait_for_package_manager(context: NodeContext) -> None:
    """A new machine may still be updating itself."""
    if shutil.which("dpkg") and shutil.which("sudo"):
        await context.spawner.spawn(["sudo", "-n", sys.executable, "-ISc", WAIT_FOR_LOCKS]).wait()


async def install(context: NodeContext, *, apt: list[str], dnf: list[str]) -> str:
    """Empty, or the end of what a failure printed. It goes on if the caller is cancelled, to spare dpkg."""
    return await asyncio.shield(_run_as_root(context, install_script(apt, dnf)))


async def _run_as_root(context: NodeContext, script: str) -> str:
    async with context.locks[INSTALL_LOCK]:
        await wait_for_package_manager(context)
        command = ["sudo", "-n", "timeout", str(INSTALL_TIMEOUT_S), "sh", "-c", script]
        try:
            return await context.spawner.run(command)
        except OSError as error:
            return str(error)
