"""Reads a session's credentials, also where that takes an MFA code."""

from __future__ import annotations

import contextlib
import getpass
import json
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

from botocore.credentials import create_credential_resolver
from botocore.exceptions import CredentialRetrievalError, NoCredentialsError
from botocore.session import Session
from botocore.utils import JSONFileCache

# Shared with the AWS CLI, so that one code serves it, `doctor` and the controller.
_ROLE_CACHE = "~/.aws/cli/cache"


class MfaCodeNeededError(Exception):
    """Nobody is there to type it."""


def prepare(session: Session, region: str) -> None:
    """Call it before the session's first client is made."""
    resolver = create_credential_resolver(session, region_name=region)
    if mfa_device(session):
        roles: Any = resolver.get_provider("assume-role")
        roles.cache = JSONFileCache(os.path.expanduser(_ROLE_CACHE))
        roles._prompter = _ask  # botocore's own would wait on a controller's terminal for ever
    session.register_component("credential_provider", resolver)


def find(session: Session) -> None:
    with _naming_the_profile():
        if session.get_credentials() is None:
            raise NoCredentialsError


def refresh(session: Session) -> None:
    """Before a call, so that a failure here is not taken for a call that may have had an effect."""
    with _naming_the_profile():
        if credentials := session.get_credentials():
            credentials.get_frozen_credentials()


@contextlib.contextmanager
def _naming_the_profile() -> Iterator[None]:
    """botocore lets these errors through from a credential_process or a token file."""
    try:
        yield
    except (FileNotFoundError, PermissionError, json.JSONDecodeError) as error:
        cause = str(error) if isinstance(error, OSError) else "its credential_process printed no valid JSON"
        raise CredentialRetrievalError(provider="the AWS profile", error_msg=cause) from error


def mfa_device(session: Session) -> str | None:
    """That of the profile's role, or of a role through which it is reached."""
    profiles = dict(session.full_config["profiles"])
    profile = profiles.pop(session.profile or "default", {})
    while "role_arn" in profile:
        if device := profile.get("mfa_serial"):
            return str(device)
        profile = profiles.pop(profile.get("source_profile"), {})
    return None


def _ask(prompt: str) -> str:
    # A controller calls AWS from other threads.
    if threading.current_thread() is threading.main_thread() and sys.stdin and sys.stdin.isatty():
        with contextlib.suppress(EOFError):
            return getpass.getpass(prompt).strip()
    raise MfaCodeNeededError("the AWS profile has mfa_serial, and needs a new code")
