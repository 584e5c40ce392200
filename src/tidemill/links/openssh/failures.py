"""Turns what ssh printed into a cause and its cure. ssh has one exit code for all, and is not translated."""

from __future__ import annotations

import re

from tidemill.model.logins import SshLogin

MAX_SHOWN_LINES = 3
MAX_SHOWN_CHARACTERS = 300
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x09\x0b-\x1f\x7f]")
# What the ssh that waited for a jump host adds, once that one has failed.
_AFTERMATH = re.compile(
    r"kex_exchange_identification: Connection closed|Connection closed by UNKNOWN|stdio forwarding failed"
)
# The first that matches: a pattern, whether the host was reached, and the words.
_CAUSES = (
    (
        r"(?s)HOST IDENTIFICATION HAS CHANGED.*?Host key for (?P<name>\S+) has changed",
        True,
        "the host key of {name} has changed, so Tidemill refuses it. If its admin confirms the new key, "
        "run `{login}`, which says how to forget the old one",
    ),
    (
        r"HOST IDENTIFICATION HAS CHANGED|REVOKED HOST KEY",
        True,
        "its host key has changed or is revoked, so Tidemill refuses it. Run `{login}` to see why",
    ),
    (
        r"Host key verification failed",
        True,
        "its host key, or its jump host's, is not in known_hosts yet. Run `{login}` once, and check the key",
    ),
    (
        r"(?P<name>\S+): Permission denied \((?P<methods>[^)]*(password|keyboard-interactive)[^)]*)\)",
        True,
        "the login as {name} was refused: Permission denied ({methods}), and Tidemill cannot type a password "
        "or a code. Install your key with `ssh-copy-id` and unlock it with `ssh-add`, or set ControlMaster "
        "in your ssh config and keep `{login}` open",
    ),
    (
        r"(?P<name>\S+): Permission denied \((?P<methods>[^)]*)\)",
        True,
        "the key was refused for {name}: Permission denied ({methods}). Make `{login}` work with no "
        "question: check the user, install your key there, and unlock it with `ssh-add`",
    ),
    (
        r"Too many authentication failures",
        True,
        "it refused too many keys. Name the right one in your ssh config, with IdentitiesOnly",
    ),
    (
        r"Could not resolve hostname (?P<name>\S+):",
        False,
        "the host name {name} is unknown: ssh could not resolve it. Check its spelling, your ssh config "
        "and your VPN, until `{login}` works",
    ),
)


class SshError(ConnectionError):
    """Its text is a cause and then a cure, with no full stop, to follow the host's name."""

    def __init__(self, message: str, *, is_refusal: bool = False) -> None:
        super().__init__(message)
        self.is_refusal = is_refusal  # the host answered, and someone must mend something


class SshTimeoutError(SshError):
    pass


def last_lines(output: str, limit: int = MAX_SHOWN_CHARACTERS) -> str:
    """On one line, and safe for a terminal."""
    lines = [line.strip().rstrip(".") for line in _ESCAPES.sub("", output).splitlines()]
    telling = [line for line in lines if line and not _AFTERMATH.match(line)] or [*filter(None, lines)]
    return "; ".join(telling[-MAX_SHOWN_LINES:])[-limit:]


def explain_failure(login: SshLogin, stderr: str) -> SshError:
    """For an ssh that has failed by itself, and not by its command's exit code."""
    for pattern, was_reached, words in _CAUSES:
        if found := re.search(pattern, stderr):
            fields = {name: last_lines(value) for name, value in found.groupdict().items()}
            return SshError(words.format(login=login, **fields), is_refusal=was_reached)
    cause = last_lines(stderr) or "the connection was closed"
    return SshError(f"it cannot be reached ({cause}). Check that it is on, and that `{login}` works")
