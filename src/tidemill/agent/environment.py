"""The variables that an attempt's processes get."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys

from tidemill.agent.context import Context
from tidemill.agent.gpus import gpus_of as gpus_of
from tidemill.agent.layout import Layout
from tidemill.protocol.messages import Start
from tidemill.protocol.wire import is_inherited

# They describe the login that started the daemon, which is long over.
_LOGIN_PREFIXES = ("SSH_", "XDG_SESSION_", "MOTD_", "PWD", "OLDPWD", "SHLVL", "_")


def base_environment(layout: Layout, *, is_cloud: bool) -> dict[str, str]:
    if not is_cloud:
        return {"PATH": os.defpath, **{n: value for n, value in os.environ.items() if is_inherited(n)}}
    env = {name: value for name, value in os.environ.items() if not name.startswith(_LOGIN_PREFIXES)}
    path = f"{os.path.expanduser('~/.local/bin')}:{env.get('PATH', os.defpath)}"
    with contextlib.suppress(FileExistsError):
        os.symlink(shutil.which("python3") or sys.executable, f"{layout.bin}/python")
    return {**env, "PATH": f"{path}:{layout.bin}"}


def job_environment(start: Start, context: Context, own: dict[str, str]) -> dict[str, str]:
    """`own` holds what Tidemill sets for this attempt, which the user's variables do not override."""
    env = {**(start.inherited or context.base_env), "PYTHONUNBUFFERED": "1"}
    if start.path and not context.is_cloud:
        env["PATH"] = start.path
    env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus_of(start, context))
    env.update(start.env)
    env.update(start.secrets)
    env.update(own)
    if start.setup:
        env["PATH"] = f"{own['TIDEMILL_ENV']}/bin:{env['PATH']}"
    return env


async def find_gpus(context: Context) -> list[str]:
    """A local node's come from its provider; a cloud node has all that it can see."""
    with contextlib.suppress(FileNotFoundError), open(context.layout.gpus) as file:
        return file.read().split()
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [device.strip() for device in visible.split(",")]
    if not context.is_cloud:
        return []
    names = await context.spawner.ask(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"])
    return [str(index) for index in range(len((names or "").strip().splitlines()))]
