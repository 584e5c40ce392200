"""On the submitter's own machine, keeps a job from importing the workdir's files, which may have changed."""

from __future__ import annotations

import functools
import os
import shlex
import shutil
from importlib import resources

from tidemill.agent.builds.relocation import write_file
from tidemill.agent.layout import short_hash
from tidemill.common.filesystem import write_atomically
from tidemill.protocol.recipes import SEARCH_PATHS

_WRAPPER = """#!/bin/sh
case ":$PYTHONPATH:" in
    *:{hook}:*) ;;
    *) export PYTHONPATH={hook}"${{PYTHONPATH:+:$PYTHONPATH}}" ;;
esac
exec {program} "$@"
"""


def moved_search_paths(env: dict[str, str], workdir: str, copy: str) -> dict[str, str]:
    """What the snapshot left out, such as a virtual environment or a built library, is still found."""
    moved = {}
    for name, value in env.items():
        if name in SEARCH_PATHS:
            entries = []
            for entry in value.split(os.pathsep):
                inside = _in_copy(entry, workdir, copy)
                entries += [inside] if inside else []
                # Or else Python would import a module that was written after the submit.
                entries += [] if inside and name == "PYTHONPATH" else [entry]
            moved[name] = os.pathsep.join(entries)
    return moved


def _in_copy(path: str, workdir: str, copy: str) -> str:
    real = os.path.realpath(path) if os.path.isabs(path) else path
    inside = copy + real[len(workdir) :]
    return inside if f"{real}/".startswith(f"{workdir}/") and os.path.exists(inside) else ""


def redirect_imports(env: dict[str, str], hooks: str, workdir: str, copy: str) -> dict[str, str]:
    """The variables that put the hook to use. `hooks` is the node's folder for it."""
    programs = {name: shutil.which(name, path=env["PATH"]) for name in ("python", "python3")}
    folder = f"{hooks}/{short_hash(_hook_source(), repr(programs))}"
    hook = f"{folder}/hook"
    if not os.path.exists(f"{hook}/sitecustomize.py"):
        os.makedirs(hook, exist_ok=True)
        os.makedirs(f"{folder}/bin", exist_ok=True)
        # Scripts often say `PYTHONPATH=. python`, which would drop the hook.
        for name, program in programs.items():
            if program:
                script = _WRAPPER.format(hook=shlex.quote(hook), program=shlex.quote(program))
                write_file(f"{folder}/bin/{name}", script, 0o755)
        write_atomically(f"{hook}/sitecustomize.py", _hook_source(), mode=0o644, sync=False)
    return {
        "TIDEMILL_WORKDIR": workdir,
        "TIDEMILL_WORKING_COPY": copy,
        "PYTHONPATH": os.pathsep.join(filter(None, [hook, env.get("PYTHONPATH")])),
        "PATH": f"{folder}/bin:{env['PATH']}",
    }


@functools.cache
def _hook_source() -> str:
    return (resources.files("tidemill.agent.builds") / "redirect_hook.py").read_text()
