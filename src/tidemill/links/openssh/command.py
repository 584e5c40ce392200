"""The command line and the variables with which ssh runs where nobody can answer it."""

from __future__ import annotations

import os
import subprocess

from tidemill.common.caches import home_from_env
from tidemill.common.ssh_agent import latest_ssh_agent
from tidemill.links.openssh.failures import SshError, last_lines
from tidemill.model.logins import SshLogin

CONNECT_TIMEOUT_S = 10
READ_CONFIG_TIMEOUT_S = 20.0
# These come before the user's config, and so win over it.
_ALWAYS = {
    "BatchMode": "yes",
    "LogLevel": "ERROR",
    # What suits a person's own session would clash with that session, or replace our command.
    "ClearAllForwardings": "yes",
    "ForwardAgent": "no",
    "ForwardX11": "no",
    "PermitLocalCommand": "no",
    "RemoteCommand": "none",
    "RequestTTY": "no",
}
# By an option: the values that would not do, and what takes their place. An older ssh lacks some of these.
_REPLACED = {
    "connecttimeout": (("none", "0"), str(CONNECT_TIMEOUT_S)),
    "serveraliveinterval": (("0", "300"), "15"),  # Debian's default in batch mode is 300
    "stricthostkeychecking": (("false", "no", "off"), "accept-new"),  # they let a changed key pass
    "sessiontype": (("none", "subsystem"), "default"),
    "stdinnull": (("yes",), "no"),
    "forkafterauthentication": (("yes",), "no"),
}


def ssh_command(login: SshLogin, remote_command: str, *, may_share: bool = True) -> list[str]:
    """Without `may_share`, it passes over a shared connection, which may have outlived its network."""
    settings, options = _users_settings(login), dict(_ALWAYS)
    options.update((name, ours) for name, (unfit, ours) in _REPLACED.items() if settings.get(name) in unfit)
    if not may_share:
        options["ControlPath"] = "none"
    elif settings.get("controlpersist", "no") == "no":
        # As the master, this process would take the user's own sessions with it when it ends.
        options["ControlMaster"] = "no"
    return ["ssh", *_as_arguments(options), *login.arguments, remote_command]


def has_shared_connection(login: SshLogin) -> bool:
    return os.path.exists(_users_settings(login).get("controlpath", ""))


def ssh_variables() -> dict[str, str]:
    """The ssh for a jump host gets none of our options. With these and no terminal, it cannot ask either."""
    agent = latest_ssh_agent(home_from_env())
    return {**os.environ, **agent, "SSH_ASKPASS_REQUIRE": "never", "SSH_ASKPASS": "false"}


def _as_arguments(options: dict[str, str]) -> list[str]:
    return [f"-o{name}={value}" for name, value in options.items()]


def _users_settings(login: SshLogin) -> dict[str, str]:
    """What ssh makes of its config for this host. It connects to nothing."""
    try:
        answer = subprocess.run(
            ["ssh", "-G", *_as_arguments(_ALWAYS), *login.arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=ssh_variables(),
            start_new_session=True,
            timeout=READ_CONFIG_TIMEOUT_S,
        )
    except FileNotFoundError:
        raise SshError("this computer has no `ssh` on its PATH. Install OpenSSH's client") from None
    except subprocess.TimeoutExpired:
        raise SshError("ssh took too long to read its config. Look at its `Match exec` lines") from None
    if answer.returncode:
        cause = last_lines(answer.stderr.decode(errors="replace"))
        raise SshError(f"ssh cannot read its config ({cause}). Mend it, so that `{login}` works")
    lines = answer.stdout.decode(errors="replace").splitlines()
    return dict(line.partition(" ")[::2] for line in lines)
