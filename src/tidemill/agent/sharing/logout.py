"""Keeps the agent and its jobs alive after a logout, where logind has `KillUserProcesses=yes`.

There, a process outlives its session only in a scope of the user's own service manager, and that manager
outlives the user's last session only if the user lingers. Neither takes root.
"""

from __future__ import annotations

import contextlib
import os
import pwd
import re
import subprocess

from tidemill.common.waiting import polls

CALL_TIMEOUT_S = 10.0
POLL_S = 0.01
_LOGIND = ("org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager")
_SYSTEMD = ("org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager")


def outlive_logout() -> str:
    """Moves this process where a logout leaves it alone. Returns the cause and the cure if it cannot."""
    if not (os.environ.get("SSH_CONNECTION") and _is_in_session()):
        return ""
    user = str(os.getuid())
    with contextlib.suppress(KeyError):
        user = pwd.getpwuid(os.getuid()).pw_name
    if not _is_killed_at_logout(user):
        return ""
    lingers = os.path.exists(f"/var/lib/systemd/linger/{user}")
    lingers = lingers or _ask("loginctl", "--no-ask-password", "enable-linger", user) is not None
    # Even with no lingering, it then lasts as long as any of the user's sessions.
    has_moved = _leave_session()
    if lingers and has_moved:
        return ""
    cure = f"run `loginctl enable-linger {user}`" if has_moved else f"add {user} to KillExcludeUsers"
    return (
        "this host ends a user's processes at logout (KillUserProcesses), so a cut link makes its jobs start "
        f"again. Ask its administrator to {cure}"
    )


def _is_in_session() -> bool:
    with contextlib.suppress(OSError), open("/proc/self/cgroup") as file:
        # The other hierarchies of cgroup v1 do not decide what is killed.
        return bool(re.search(r"^\d+:(name=systemd)?:.*/session-[^/]+\.scope$", file.read(), re.MULTILINE))
    return False


def _is_killed_at_logout(user: str) -> bool:
    """By the rule in logind.conf(5)."""
    answer = _ask(
        "busctl", "get-property", *_LOGIND, "KillUserProcesses", "KillOnlyUsers", "KillExcludeUsers"
    )
    if answer is None:
        return False
    everybody, *lists = answer.splitlines()
    only, excluded = (re.findall(r'"([^"]*)"', line) for line in lists)
    if user in (excluded or ["root"]):
        return False
    return user in only if only else everybody.endswith("true")


def _leave_session() -> bool:
    name, pids = f"tidemill-{os.urandom(6).hex()}.scope", ("PIDs", "au", "1", str(os.getpid()))
    call = ("busctl", "--user", "call", *_SYSTEMD, "StartTransientUnit", "ssa(sv)a(sa(sv))", name, "fail")
    # From systemd 253, a whole scope is stopped when the kernel kills one job for memory. Older ones refuse
    # the setting.
    for properties in (("2", *pids, "OOMPolicy", "s", "continue"), ("1", *pids)):
        if _ask(*call, *properties, "0") is not None:
            return any(not _is_in_session() for _ in polls(CALL_TIMEOUT_S, POLL_S))
    return False


def _ask(*command: str) -> str | None:
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=True,
            timeout=CALL_TIMEOUT_S,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None
