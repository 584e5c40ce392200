"""What is needed to run a job's setup."""

from __future__ import annotations

import os
import re
import shutil

# Run by the job's own python. The new environment also sees the packages that this python has.
_MAKE_ENV = """
import os, site, subprocess, sys, venv
target, pip_script, wants_pip = sys.argv[1:]
venv.EnvBuilder(system_site_packages=sys.prefix == sys.base_prefix, symlinks=True).create(target)
python = target + "/bin/python"
ask = "import sysconfig; print(sysconfig.get_path('purelib'))"
packages = subprocess.check_output([python, "-c", ask], text=True).strip()
if sys.prefix != sys.base_prefix:
    with open(packages + "/tidemill-parent.pth", "w") as file:
        for folder in site.getsitepackages():
            file.write("import site; site.addsitedir(%a)\\n" % folder)
for name in ("pip", "pip3"):
    with open(target + "/bin/" + name, "w") as file:
        file.write(pip_script)
    os.chmod(target + "/bin/" + name, 0o755)
if wants_pip:
    subprocess.call([target + "/bin/pip", "--version"], stdout=subprocess.DEVNULL)
"""
_WITH_PYTHON = """
python=$(command -v python || command -v python3) || exit 0
exec "$python" -I -c "$@"
"""
# Fetches pip only when it is first used. Ubuntu's images have neither pip nor ensurepip.
_PIP_SCRIPT = """#!/bin/sh
python="${0%/*}/python"
if ! "$python" -c 'import pip' 2>/dev/null; then
    "$python" -m ensurepip --altinstall >/dev/null 2>&1 || FALLBACK
fi
exec "$python" -m pip "$@"
"""
_INSTALL_PIP = (
    "sudo -n sh -c 'apt-get -qq update; DEBIAN_FRONTEND=noninteractive"
    " apt-get -qq -o DPkg::Lock::Timeout=300 install --no-install-recommends python3-pip' >&2"
)


def find_python(env: dict[str, str]) -> str | None:
    return shutil.which("python", path=env["PATH"]) or shutil.which("python3", path=env["PATH"])


def pip_script(fallback: str) -> str:
    """`fallback` is a shell command that gets pip where Python has no ensurepip."""
    return _PIP_SCRIPT.replace("FALLBACK", fallback)


def wants_pip(setup: str) -> bool:
    """`python -m pip` does not pass through the script that fetches it."""
    return re.search(r"-m\s*pip\b", setup) is not None


def make_env_command(folder: str, setup: str, *, may_use_apt: bool) -> list[str]:
    """The shell finds the job's own Python, also in a container. With none, it does nothing."""
    script = pip_script(_INSTALL_PIP if may_use_apt else "true")
    return ["/bin/sh", "-c", _WITH_PYTHON, "sh", _MAKE_ENV, folder, script, "yes" * wants_pip(setup)]


def script_command(script: str, *, may_use_bash: bool = True) -> list[str]:
    """A script of several lines stops at the first that fails."""
    shell = "/bin/bash" if may_use_bash and os.path.exists("/bin/bash") else "/bin/sh"
    return [shell, "-ec" if "\n" in script.strip() else "-c", script]
