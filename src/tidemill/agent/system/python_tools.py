"""Installs pip and what `python3 -m venv` needs, which a stock Ubuntu lacks, before a script uses them."""

from __future__ import annotations

import contextlib
import logging
import os
import re
from collections import Counter
from collections.abc import Callable

from tidemill.agent.context import NodeContext
from tidemill.agent.system import system_packages
from tidemill.protocol.messages import Start

MAX_TRIES = 2  # for each package, as a machine with no route to its repositories is slow to say so
MAX_SCRIPTS = 20
MAX_SCRIPT_BYTES = 1 << 18
# By the module that shows it to be there: how a script uses a tool, and its Debian package.
_TOOLS = {
    "pip": (re.compile(r"""-m[\s'",]*pip\b"""), system_packages.PIP_PACKAGE),
    "ensurepip": (re.compile(r"""-m[\s'",]*(?:venv|ensurepip)\b"""), "python3-venv"),
}
_PIP_COMMAND = re.compile(r"(?<![\w/.-])pip3?\b")
_SCRIPT_NAME = re.compile(r"[\w./-]{1,200}\.(?:sh|bash)\b|(?<![\w./-])make\b")

_tries: Counter[str] = Counter()
_log = logging.getLogger(__name__)


async def install_for_setup(context: NodeContext, script: str) -> None:
    """A pool's setup may run `sudo pip`, which the `pip` that installs itself cannot serve."""
    await _install(context, _PIP_COMMAND.sub("-m pip", script), _log.warning)


async def install_for_job(
    context: NodeContext, start: Start, folder: str, say: Callable[[str], None]
) -> None:
    """Goes by its command, its setup, and the shell scripts or the Makefile that these name."""
    if not context.is_disposable or start.image:
        return
    texts = [" ".join([*start.argv, start.setup])]
    for name in list(dict.fromkeys(_SCRIPT_NAME.findall(texts[0])))[:MAX_SCRIPTS]:
        path = os.path.normpath(os.path.join(folder, "Makefile" if name == "make" else name))
        if path.startswith(f"{folder}/") and os.path.isfile(path):
            with contextlib.suppress(OSError), open(path, errors="replace") as file:
                texts.append(file.read(MAX_SCRIPT_BYTES))
    await _install(context, "\n".join(texts), say)


async def _install(context: NodeContext, script: str, say: Callable[[str], None]) -> None:
    """The script may yet do without them, and otherwise says what it misses."""
    for module, (usage, package) in _TOOLS.items():
        if not usage.search(script):
            continue
        async with context.locks[package]:
            question = ["python3", "-c", f"import importlib.util as u; assert u.find_spec({module!r})"]
            if (
                _tries[package] >= MAX_TRIES
                or await context.spawner.ask(question, context.base_env) is not None
            ):
                continue
            say(f"installing {package}, as this node's image lacks it")
            apt = ["--no-install-recommends", package]
            if failure := await system_packages.install(context, apt=apt, dnf=[system_packages.PIP_PACKAGE]):
                _tries[package] += 1
                say(f"{package} could not be installed: {failure}")
