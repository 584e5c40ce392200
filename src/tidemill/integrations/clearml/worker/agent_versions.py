"""The releases of clearml-agent whose private names `idle_exit` is known to fit.

Run as a program, it exits 0 if its Python has one of them.
"""

from __future__ import annotations

import importlib
import re
import sys

OLDEST, FIRST_UNKNOWN = (1, 5), (4, 0)
REQUIREMENT = "clearml-agent>={}.{},<{}.{}".format(*OLDEST, *FIRST_UNKNOWN)


def installed_version() -> str:
    return str(importlib.import_module("clearml_agent.version").__version__)


def is_supported(version: str) -> bool:
    return OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) < FIRST_UNKNOWN


if __name__ == "__main__":
    found = installed_version()
    if not is_supported(found):
        print(f"tidemill: {sys.executable} has clearml-agent {found}, and only {REQUIREMENT} works")
        sys.exit(1)
