"""Puts Ray, and on the head Tidemill, into whichever Python a cluster file starts Ray with."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

from tidemill.common.filesystem import remove_tree
from tidemill.integrations.ray.node import NodeError, say

CODE, LIBRARIES = "code", "libraries"  # in the node's folder
_PIP_OPTIONS = ("--quiet", "--no-compile", "--disable-pip-version-check")
_QUESTION = """
import importlib.util, json, site, sys, sysconfig
print(json.dumps({
    "version": sys.version_info[:2],
    "has_pip": bool(importlib.util.find_spec("pip")),
    "site": sysconfig.get_path("purelib"),
    "user_site": site.getusersitepackages() if site.ENABLE_USER_SITE else "",
}))
"""


class Python:
    def __init__(self, program: str) -> None:
        self.program = program
        try:
            facts = json.loads(subprocess.check_output([program, "-c", _QUESTION]).splitlines()[-1])
        except (OSError, subprocess.CalledProcessError) as error:
            raise NodeError(f"{program} does not run: {error}. Check the file's setup commands.") from None
        self.version = tuple(facts["version"])
        self._has_pip = facts["has_pip"]
        self._site = facts["site"] if os.access(facts["site"], os.W_OK) else facts["user_site"]
        # An environment that was made with sudo.
        self._as_owner = [] if self._site else ["sudo", "-n"]
        self._site = self._site or facts["site"]

    def install(self, requirement: str, target: Path | None = None) -> None:
        say(f"installing {requirement} for {self.program}")
        if self._has_pip:
            command = [self.program, "-m", "pip", "install", *_PIP_OPTIONS]
        elif uv := shutil.which("uv"):
            command = [uv, "pip", "install", "--quiet", "--python", self.program]
        else:
            command = [shutil.which("pip") or "pip", "--python", self.program, "install", *_PIP_OPTIONS]
        if target:
            command += ["--target", str(target), *["--no-warn-conflicts"] * self._has_pip]
        try:
            subprocess.run([*([] if target else self._as_owner), *command, requirement], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise NodeError(
                f"{requirement} could not be installed for {self.program}: {error} The node needs pip or uv, "
                "Python 3.10 or later, and a way to a package index."
            ) from None

    def import_first_from(self, folder: Path) -> None:
        script = 'mkdir -p "$0" && cat >"$0/tidemill-ray.pth"'
        line = f"import sys; sys.path.insert(0, {str(folder)!r})\n"
        subprocess.run([*self._as_owner, "sh", "-c", script, self._site], input=line.encode(), check=True)


def provide_ray(name: str, version: str) -> str:
    """The path of the program that a command calls `name`. A Ray that is there already is left alone."""
    if not shutil.which(name):
        folder = os.path.dirname(name)
        Python(f"{folder}/python" if folder else _active_python()).install(f"ray[default]=={version}")
    if program := shutil.which(name):
        return program
    raise NodeError(f"Ray is installed, but {name} is not found. Put its folder on the PATH in ~/.bashrc.")


def provide_tidemill(python: Python, archive: Path, folder: Path, botocore_version: str) -> None:
    """No package of the user's changes. Cluster files often pin an old boto3, so botocore is kept apart."""
    if python.version < (3, 10):
        raise NodeError(
            f"this head cannot scale, as its Ray runs on Python {'.'.join(map(str, python.version))}. "
            "Tidemill's node provider needs 3.10 or later. Choose a newer image or environment."
        )
    libraries = folder / LIBRARIES
    if not (libraries / f"botocore-{botocore_version}.dist-info").exists():
        remove_tree(libraries)
        python.install(f"botocore=={botocore_version}", libraries)
    remove_tree(folder / CODE)
    with zipfile.ZipFile(archive) as content:
        content.extractall(folder / CODE, [name for name in content.namelist() if "/" in name])
    python.import_first_from(folder / CODE)


def python_of(program: str) -> Python:
    """Its first line names it, unless it is a shim, or the path is too long for that."""
    with open(program, errors="replace") as file:
        named = re.match(r"#!\s*(/\S*/python[\d.]*)\s", file.readline(4096))
    beside = Path(program).resolve().with_name("python")
    return Python(named[1] if named else str(beside) if beside.exists() else _active_python())


def _active_python() -> str:
    return shutil.which("python3") or "python3"
