"""Finds the ClearML server and its keys where ClearML's own tools do: the environment, then clearml.conf."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from tidemill.inputs.text import read_text
from tidemill.model.errors import InputError

MAX_CONF_BYTES = 256 << 10
SECRET_VARIABLES = (
    *(f"{brand}_API_{part}_KEY" for brand in ("CLEARML", "TRAINS") for part in ("ACCESS", "SECRET")),
    *("CLEARML_AUTH_TOKEN", "CLEARML_AUTOSCALER_GIT_USER", "CLEARML_AUTOSCALER_GIT_PASSWORD"),
)
_USUAL_FILES = ("~/clearml.conf", "~/trains.conf")
_YES, _NO = ("true", "yes", "on", "y", "t", "1"), ("false", "no", "off", "n", "f", "0")


@dataclass(frozen=True)
class ClearmlAccess:
    api_host: str
    web_host: str = ""
    files_host: str = ""
    verify: bool | str = True  # or the path of a CA bundle
    access_key: str = field(default="", repr=False)
    secret_key: str = field(default="", repr=False)
    token: str = field(default="", repr=False)  # used in place of the keys


def find_access(given: Mapping[str, str | None] | None = None) -> ClearmlAccess:
    """There is no default server: keys go only where the user said.

    `given` comes before the environment, and has its variables' names less `CLEARML_`.
    """
    conf, given = _read_conf(), given or {}

    def setting(variable: str, *keys: str) -> str:
        values = [given.get(variable), _variable(variable), *(_look_up(conf, key) for key in keys)]
        return next((value for value in values if value), "")

    access = ClearmlAccess(
        api_host=_checked_host(setting("API_HOST", "api.api_server", "api.host")),
        web_host=setting("WEB_HOST", "api.web_server"),
        files_host=setting("FILES_HOST", "api.files_server"),
        verify=_verification(setting("API_HOST_VERIFY_CERT", "api.verify_certificate")),
        access_key=setting("API_ACCESS_KEY", "api.credentials.access_key"),
        secret_key=setting("API_SECRET_KEY", "api.credentials.secret_key"),
        token=given.get("AUTH_TOKEN") or os.environ.get("CLEARML_AUTH_TOKEN", "").strip(),
    )
    if not access.token and not (access.access_key and access.secret_key):
        raise InputError(
            "There are no ClearML credentials. Run `clearml-init`, "
            "or set CLEARML_API_ACCESS_KEY and CLEARML_API_SECRET_KEY."
        )
    if not re.fullmatch(r"[!-~]*", access.token):
        raise InputError("CLEARML_AUTH_TOKEN is not a token. Copy it again, or unset it to use the keys.")
    return access


def check_extra_conf(text: str) -> None:
    """A worker would find the same mistake, but only once its machine was paid for."""
    # Included files are the worker's, and so is the shell that expands the text.
    if text.strip() and not re.search(r"^\s*include\b|[$`]|\\$", text, re.MULTILINE):
        _parse(text, "extra_clearml_conf", resolve=False)


def _variable(name: str) -> str:
    return (os.environ.get(f"CLEARML_{name}") or os.environ.get(f"TRAINS_{name}") or "").strip()


def _read_conf() -> Any:
    named = _variable("CONFIG_FILE")
    usual = (path for path in map(os.path.expanduser, _USUAL_FILES) if os.path.exists(path))
    path = os.path.expanduser(os.path.expandvars(named)) if named else next(usual, None)
    if path is None:
        return None
    return _parse(read_text(path, MAX_CONF_BYTES), path, basedir=str(Path(path).parent))


def _parse(text: str, source: str, **options: object) -> Any:
    import warnings

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about pyhocon's use of pyparsing
        from pyhocon import ConfigFactory

        try:
            return ConfigFactory.parse_string(text, **options)
        except Exception as error:  # pyhocon has no common base, and its messages may quote a secret
            line = f", near line {error.lineno}" if hasattr(error, "lineno") else ""
            raise InputError(
                f"{source}{line}: this is not valid HOCON. Check its braces, quotes and ${{variables}}."
            ) from None


def _look_up(conf: Any, key: str) -> str:
    for part in key.split("."):
        conf = conf.get(part, None) if isinstance(conf, dict) else None
    return str(conf).strip() if isinstance(conf, str | int | float) else ""


def _checked_host(host: str) -> str:
    if not host:
        raise InputError("No ClearML server is named. Run `clearml-init`, or set CLEARML_API_HOST.")
    try:
        parts = urlsplit(host)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or "@" in parts.netloc or not re.fullmatch(r"[!-~]+", host):
        raise InputError(
            "The ClearML API server must look like https://HOST:PORT, with no user or password. "
            "Correct CLEARML_API_HOST, or api.api_server in clearml.conf."
        )
    return host.rstrip("/")


def _verification(text: str) -> bool | str:
    if text.lower() in ("", *_YES, *_NO):
        return text.lower() not in _NO
    if not os.path.exists(path := os.path.expanduser(text)):
        raise InputError(f"verify_certificate must be true, false or a CA bundle, and there is no {path}.")
    return path
