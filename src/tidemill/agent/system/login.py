"""What a login has on this machine, which a job should have too."""

from __future__ import annotations

import glob
import logging
import os
import pwd
from pathlib import Path

from tidemill.agent.context import BOOT_PROOF, NodeContext
from tidemill.agent.layout import read_note
from tidemill.agent.system import lease
from tidemill.agent.system.spawning import Spawner

_BEGIN, _END = "\0tidemill-begin\0", "\0tidemill-end\0"
# Marked, as a login script may print too.
_PRINT = r"printf '\000tidemill-begin\000'; /usr/bin/env -0; printf '\000tidemill-end\000'"
# They describe one login, which is long over when a job starts.
_SESSION_VARIABLES = ("PWD", "OLDPWD", "SHLVL", "_", "PS1", "PS2", "PROMPT_COMMAND")
_SESSION_PREFIXES = ("SSH_", "XDG_SESSION_", "MOTD_")
# The SSH server applies these before any shell runs.
_PAM_FILES = (lease.ENVIRONMENT_FILE, "/etc/security/limits.conf", "/etc/security/limits.d/*")

_log = logging.getLogger(__name__)


async def login_variables(spawner: Spawner) -> dict[str, str]:
    """The agent's own, where the login scripts fail or hang."""
    shell = pwd.getpwuid(os.getuid()).pw_shell or "/bin/sh"
    env = dict(os.environ)
    # Only an interactive shell reads all of ~/.bashrc, which is where conda puts itself.
    commands = [[shell, "-l", "-i", "-c", _PRINT], [shell, "-l", "-c", _PRINT]]
    if shell.endswith("csh"):  # it takes -l only as its sole option
        commands = [["/bin/sh", "-c", 'printf "%s\\n" "$1" | "$0" -l', shell, _PRINT]]
    for command in commands:
        output = await spawner.ask(command) or ""
        listing, is_whole, _ = output.partition(_BEGIN)[2].partition(_END)
        if is_whole:
            env = dict(entry.split("=", 1) for entry in listing.split("\0") if "=" in entry)
            break
        _log.error("the login scripts did not finish under %s", " ".join(command[:-1]))
    return {
        name: value
        for name, value in env.items()
        if name not in _SESSION_VARIABLES and not name.startswith(_SESSION_PREFIXES)
    }


def needs_new_login(context: NodeContext) -> bool:
    """Whether the agent's groups, limits or variables may be out of date. True once for each change."""
    if not context.is_disposable:
        return False
    user = pwd.getpwuid(os.getuid())
    groups = sorted(set(os.getgrouplist(user.pw_name, user.pw_gid)) - {os.getgid(), *os.getgroups()})
    booted_at = os.path.getmtime(BOOT_PROOF)
    edits = [
        os.path.getmtime(path) for name in _PAM_FILES for path in glob.glob(name) if os.path.exists(path)
    ]
    if not groups and max(edits, default=0) < booted_at:
        return False
    state = repr([booted_at, os.path.getmtime("/etc/group"), sorted(edits)])
    if read_note(context.layout.login_state) == state:
        return False
    Path(context.layout.login_state).write_text(state)
    return True
