"""Scripts that install system packages with apt or dnf. They are run as root."""

from __future__ import annotations

import shlex
import shutil

LOCK_WAIT_S = 600
INSTALL_TIMEOUT_S = 900

# In Python. `apt-get update` and `dpkg` have no option to wait, as `apt-get install` has.
WAIT_FOR_LOCKS = f"""
import fcntl, os, signal
signal.alarm({LOCK_WAIT_S})
for name in ("apt/lists/lock", "dpkg/lock-frontend", "dpkg/lock") * 2:
    if os.path.exists("/var/lib/" + name):
        with open("/var/lib/" + name, "a") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
"""
# The first command finishes what a cancelled job may have left half installed.
_APT = f"""
export DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1
dpkg --configure --pending 2>/dev/null
apt-get -qq update
apt-get -qq -o DPkg::Lock::Timeout={LOCK_WAIT_S} install """


def install_script(apt: list[str], dnf: list[str]) -> str:
    return _APT + shlex.join(apt) if shutil.which("apt-get") else shlex.join(["dnf", "-qy", "install", *dnf])
