"""Reads a script's settings as the autoscaler's file, so that both are checked and carried over alike."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tidemill.inputs.scalars import typed
from tidemill.inputs.yaml_text import Document
from tidemill.integrations.clearml.credentials import ClearmlAccess, find_access
from tidemill.integrations.importers.clearml_file import ClearmlFile, clearml_file_of

_TIMINGS = ("max_idle_time_min", "polling_interval_time_min", "max_spin_up_time_min", "workers_prefix")


def timings_of(scaler: object) -> dict[str, Any]:
    return {key: getattr(scaler, key, None) for key in _TIMINGS}


def file_of(hyper: Mapping[str, Any], queues: object, resources: object, **others: object) -> ClearmlFile:
    configurations = {"queues": queues, "resource_configurations": resources, **others}
    data = typed({"hyper_params": hyper, "configurations": configurations})
    return clearml_file_of(Document("The autoscaler's settings", data))


def outline_of(scaler: Any) -> ClearmlFile:
    """Only the queues and the times: another cloud's resources have other keys."""
    resources = scaler.resource_configurations
    if isinstance(resources, Mapping):
        resources = {name: {"instance_type": "any"} for name in resources}
    return file_of(timings_of(scaler), scaler.queues, resources)


def access_of(owner: object) -> ClearmlAccess:
    """The server and keys that a driver or scaler names, and for the rest those of the environment."""
    hosts = {"API_HOST": "api_server", "WEB_HOST": "web_server", "FILES_HOST": "files_server"}
    keys = {"API_ACCESS_KEY": "access_key", "API_SECRET_KEY": "secret_key", "AUTH_TOKEN": "auth_token"}
    return find_access({variable: getattr(owner, name, "") for variable, name in (hosts | keys).items()})
