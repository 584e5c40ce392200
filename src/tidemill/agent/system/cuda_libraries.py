"""Keeps an image's CUDA libraries from taking the place of those that a Python package brings.

The loader searches LD_LIBRARY_PATH, then a library's own RUNPATH, then its cache. So CUDA's folders are moved
from the first to the last: PyTorch loads its own cuDNN, and a program that has none still finds the image's.
"""

from __future__ import annotations

import contextlib
import logging
import os

from tidemill.agent.system.spawning import Spawner

LOADER_FILE = "/etc/ld.so.conf.d/00-tidemill-cuda.conf"
TOOLKIT_PREFIX = "/usr/local/cuda"
_BROUGHT_BY_PACKAGES = ("libcudnn", "libcublas", "libcudart", "libcupti", "libnccl.so", "libnvJitLink")
PROFILE_FILE = "/etc/profile.d/zz-tidemill-cuda.sh"
# For shells that read the image's login scripts again, such as a hold's.
_PROFILE = f"""\
if [ -n "${{LD_LIBRARY_PATH-}}" ]; then
    LD_LIBRARY_PATH=$(printf '%s\\n' "$LD_LIBRARY_PATH" | tr : '\\n' |
        grep -vxFf {LOADER_FILE} | paste -sd: -)
fi
"""
_REGISTER = f"""
umask 022; profile=$1; shift
printf '%s\\n' "$@" >>{LOADER_FILE} && ldconfig && printf %s "$profile" >{PROFILE_FILE}
"""
_BASHRC_LINE = f"[ ! -r {PROFILE_FILE} ] || . {PROFILE_FILE}\n"

_log = logging.getLogger(__name__)


def _holds_cuda(folder: str) -> bool:
    """A folder of the user's own, or of a Python package, was put on the path on purpose."""
    if (
        not os.path.isabs(folder)
        or folder.startswith(os.path.expanduser("~/"))
        or "/site-packages/" in folder
    ):
        return False
    names: list[str] = []
    with contextlib.suppress(OSError):
        names = os.listdir(folder)
    if any(name.startswith(_BROUGHT_BY_PACKAGES) for name in names):
        return True
    # A forward-compatible driver has to stay ahead of the installed one.
    return folder.startswith(TOOLKIT_PREFIX) and "libcuda.so.1" not in names


async def put_image_cuda_last(env: dict[str, str], spawner: Spawner) -> None:
    """Edits `env`."""
    folders = list(dict.fromkeys(env.get("LD_LIBRARY_PATH", "").split(":")))
    moved = [folder for folder in folders if _holds_cuda(folder)]
    if not moved:
        return
    if await spawner.ask(["sudo", "-n", "sh", "-c", _REGISTER, "sh", _PROFILE, *moved]) is None:
        _log.error("the loader's cache could not be updated, so LD_LIBRARY_PATH keeps %s", moved)
        return
    env["LD_LIBRARY_PATH"] = ":".join(folder for folder in folders if folder not in moved)
    with contextlib.suppress(OSError), open(os.path.expanduser("~/.bashrc"), "r+b") as bashrc:
        if _BASHRC_LINE.encode() not in bashrc.read():
            bashrc.write(f"\n{_BASHRC_LINE}".encode())
