"""Installs what a rented machine's image lacks, with apt or dnf."""

from __future__ import annotations

import asyncio
import shlex
import shutil
import sys
import tempfile

from tidemill.agent.context import Context

LOCK_WAIT_S = 600
INSTALL_TIMEOUT_S = 900
SHOWN_OUTPUT_BYTES = 400

# `apt-get update` and `dpkg` have no option to wait, as `apt-get install` has.
_WAIT_FOR_LOCKS = f"""
import fcntl, os, signal
signal.alarm({LOCK_WAIT_S})
for name in ("apt/lists/lock", "dpkg/lock-frontend", "dpkg/lock") * 2:
    if os.path.exists("/var/lib/" + name):
        with open("/var/lib/" + name, "a") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
"""
_APT = f"""
export DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1
apt-get -qq update
apt-get -qq -o DPkg::Lock::Timeout={LOCK_WAIT_S} install """


async def wait_for_package_manager(context: Context) -> None:
    """A new machine may still be updating itself."""
    if shutil.which("dpkg") and shutil.which("sudo"):
        await context.spawner.spawn(["sudo", "-n", sys.executable, "-ISc", _WAIT_FOR_LOCKS]).wait()


async def install(context: Context, *, apt: list[str], dnf: list[str]) -> str:
    """Empty, or the end of what a failure printed. It goes on if the caller is cancelled, to spare dpkg."""
    script = (
        _APT + shlex.join(apt) if shutil.which("apt-get") else shlex.join(["dnf", "-qy", "install", *dnf])
    )
    return await asyncio.shield(_run_as_root(context, script))


async def _run_as_root(context: Context, script: str) -> str:
    async with context.setup_locks.setdefault("system packages", asyncio.Lock()):
        await wait_for_package_manager(context)
        with tempfile.TemporaryFile() as log:
            command = ["sudo", "-n", "timeout", str(INSTALL_TIMEOUT_S), "sh", "-c", script]
            try:
                exit_code = await context.spawner.spawn(command, stdout=log, stderr=log).wait()
            except OSError as error:
                return str(error)
            log.seek(0)
            output = log.read()[-SHOWN_OUTPUT_BYTES:].decode(errors="replace").strip()
    return output or f"exit code {exit_code}" if exit_code else ""
