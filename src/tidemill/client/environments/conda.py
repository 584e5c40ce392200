"""Solves an environment.yml with micromamba."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name

from tidemill.client.environments import tools
from tidemill.client.environments.declarations.requirements import CondaRequirements
from tidemill.client.environments.uv_program import ResolveError, run_tool
from tidemill.protocol.recipes import LOCAL, this_platform

# What the default images offer, since micromamba would otherwise solve for this machine.
NODE_GLIBC = "2.34"
NODE_CUDA = "12.8"
_NAMES_ON_PYPI = {"pytorch": "torch", "matplotlib-base": "matplotlib", "py-opencv": "opencv-python"}


@dataclass
class CondaLock:
    text: str  # an explicit specification
    python: str  # its version; empty if it has none
    provided: list[str]  # the Python packages in it, by their names on an index


def solve(
    needs: CondaRequirements, target: str, micromamba: Path, scratch: Path, *, has_gpus: bool
) -> CondaLock:
    platform = this_platform() if target == LOCAL else target
    channels = [channel for channel in needs.channels if channel != "nodefaults"]
    argv = [str(micromamba), "create", "--dry-run", "--yes"]
    argv += ["--prefix", f"{scratch}/conda", "--root-prefix", f"{micromamba.parent}/cache"]
    argv += ["--platform", tools.CONDA_PLATFORMS[platform][0], *["--override-channels"] * bool(channels)]
    argv += [*(word for channel in channels for word in ("--channel", channel)), *needs.specs]
    node = {"CONDA_OVERRIDE_GLIBC": NODE_GLIBC, "CONDA_OVERRIDE_CUDA": NODE_CUDA if has_gpus else ""}
    variables = {} if target == LOCAL else {name: os.environ.get(name, value) for name, value in node.items()}
    try:
        answer = json.loads(run_tool([*argv, "--json"], scratch, variables))
    except ResolveError:
        run_tool(argv, scratch, variables)  # which explains itself far better
        raise
    packages = answer.get("actions", {}).get("LINK", [])
    urls = [f"{package['url']}#{package['md5']}".rstrip("#") for package in packages]
    if any(re.search(r"://[^/]*@|/t/[^/]+/", url) for url in urls):
        raise ResolveError(
            "a channel needs a login, which would be kept on the node. Install from it in --setup"
        )
    for_python = [p["name"] for p in packages if any(each.split()[0] == "python" for each in p["depends"])]
    return CondaLock(
        "\n".join(["@EXPLICIT", *sorted(urls), ""]),
        next((package["version"] for package in packages if package["name"] == "python"), ""),
        [canonicalize_name(_NAMES_ON_PYPI.get(name, name)) for name in for_python],
    )
