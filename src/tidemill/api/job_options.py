"""A job given as a command and options by name, as a person would write it for curl."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tidemill.config.jobs.option_table import COMMAND_KEY, KEYS, keys_in
from tidemill.config.jobs.parsing import build_job
from tidemill.inputs.names import shown, suggest
from tidemill.model.errors import InputError
from tidemill.model.spec import JobRequest

# On a client these may also name a file or a variable. Here those would be the server's own.
_BY_VALUE: dict[str, tuple[type, str, dict[str, Any]]] = {
    "env": (dict, "an object of names and values", {"type": "object"}),
    "secret": (
        dict,
        "an object of names and values",
        {"type": "object", "additionalProperties": {"type": "string"}},
    ),
    "each": (list, "a list with an object for each row", {"type": "array", "items": {"type": "object"}}),
}
_OPTIONS = {"command": COMMAND_KEY, **keys_in("api")}


def request_from_options(body: dict[str, Any]) -> JobRequest:
    options = {key.replace("-", "_"): value for key, value in body.items() if value is not None}
    command = options.pop("command", None)
    for key, value in options.items():
        _check_option(key, value)
    secret_values = options.pop("secret", {})
    if not all(isinstance(value, str) for value in secret_values.values()):
        raise InputError("secret: each value must be a string.")
    job = build_job(command, {**options, "secret": list(secret_values) or None, "no_workdir": True}, Path())
    return JobRequest(job.spec, job.rows, secret_values)


def _check_option(key: str, value: object) -> None:
    if key in KEYS and key not in _OPTIONS:
        raise InputError(f"{key}: only the tidemill command and the Python client take this option.")
    if key not in _OPTIONS:
        raise InputError(f"There is no option {shown(key)}. {suggest(key, _OPTIONS)}")
    if key in _BY_VALUE and not isinstance(value, _BY_VALUE[key][0]):
        raise InputError(f"{key}: give {_BY_VALUE[key][1]}.")


def job_options_schema() -> dict[str, Any]:
    properties = {name: {**key.type.schema, "description": key.help} for name, key in _OPTIONS.items()}
    for name, (_, what, schema) in _BY_VALUE.items():
        properties[name] = {**schema, "description": f"Give {what}."}
    return {"type": "object", "properties": properties, "additionalProperties": False}
