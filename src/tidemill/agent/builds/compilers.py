"""Gives a rented node a C and C++ compiler, which the stock images lack."""

from __future__ import annotations

import glob
import shutil
from collections.abc import Callable

from tidemill.agent.context import NodeContext
from tidemill.agent.system import system_packages


def is_there() -> bool:
    return bool(shutil.which("g++") and glob.glob("/usr/include/python3*/Python.h"))


async def add(context: NodeContext, say: Callable[[str], None]) -> bool:
    """Whether it is there now."""
    say("installing a compiler and Python's headers, as this node's image lacks them, to build again")
    apt, dnf = ["--no-install-recommends", "g++", "make", "python3-dev"], ["gcc-c++", "make", "python3-devel"]
    if failure := await system_packages.install(context, apt=apt, dnf=dnf):
        say(f"the compiler could not be installed: {failure}")
    return not failure
