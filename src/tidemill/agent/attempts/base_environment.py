"""The variables that all jobs on a node start from."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys

from tidemill.agent.context import NodeContext
from tidemill.agent.system.cuda_libraries import put_image_cuda_last
from tidemill.agent.system.login import login_variables
from tidemill.agent.system.system_packages import offer_pip
from tidemill.protocol.wire import is_inherited


async def base_environment(context: NodeContext) -> dict[str, str]:
    if context.is_controller_host:
        return {"PATH": os.defpath, **{n: value for n, value in os.environ.items() if is_inherited(n)}}
    env = await login_variables(context.spawner)
    # Debian's /etc/profile drops what /etc/environment put on the PATH.
    folders = [*env.get("PATH", os.defpath).split(":"), *os.environ.get("PATH", os.defpath).split(":")]
    # A login leaves this out until it exists, and pip makes it.
    if (own_programs := os.path.expanduser("~/.local/bin")) not in folders:
        folders.insert(0, own_programs)
    env["PATH"] = ":".join(dict.fromkeys([*folders, context.layout.bin]))
    _link_python(f"{context.layout.bin}/python", env["PATH"])
    if context.is_disposable:
        offer_pip(context.layout.bin)
        await put_image_cuda_last(env, context.spawner)
    return env


def _link_python(link: str, path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(link)
    os.symlink(shutil.which("python3", path=path) or sys.executable, link)
