"""The options that a job was given, by name, for `show`. No secret's value is among them."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from tidemill.config.jobs.grid import as_typed
from tidemill.config.jobs.job_checks import as_options
from tidemill.config.jobs.option_table import JOB_OPTIONS
from tidemill.config.jobs.syntaxes import SYNTAXES
from tidemill.config.units import describe_duration
from tidemill.config.value_types import BadValue, as_number
from tidemill.inputs.names import fold
from tidemill.inputs.scalars import is_null
from tidemill.model.spec import JobSpec

_BY_SPELLING = {fold(word): each for each in JOB_OPTIONS for word in (each.name, *each.names)}


def describe_options(typed: Mapping[str, object], checked: Mapping[str, Any]) -> dict[str, Any]:
    """`checked` is what reading `typed` gave."""
    described = {}
    for key, value in typed.items():
        option = _BY_SPELLING[fold(str(key))]
        if is_null(value) or option.name == "dry_run":
            continue
        if SYNTAXES[option.syntax].is_shown_as_typed:
            described[option.name] = _plain(value)
        elif option.syntax == "grid":
            described[option.name] = as_typed(checked[option.attribute])
        elif option.syntax == "table":
            described[option.name] = str(value) if isinstance(value, str | os.PathLike) else "rows"
        else:
            described[option.name] = checked[option.attribute]
    return described


def _plain(value: object) -> object:
    if isinstance(value, list | tuple):
        return ":".join(map(str, value))
    if isinstance(value, timedelta):
        return describe_duration(value.total_seconds())
    with contextlib.suppress(BadValue):
        number = as_number(value)
        return int(number) if number.is_integer() else number
    return str(value)


def options_of(spec: JobSpec) -> dict[str, Any]:
    """For a job from a client that kept no record: those that differ from their defaults, in base units."""
    if spec.options:
        return dict(json.loads(spec.options))
    usual = as_options(JobSpec(()))
    options = {name: value for name, value in as_options(spec).items() if value != usual.get(name)}
    options |= {name: _plain(value) for name, value in options.items() if isinstance(value, float)}
    if spec.need.gpu_model:
        options["gpus"] = options["gpus"].removesuffix(".0")
    if "nodes" in options:
        options["nodes"] = _plain(options["nodes"]) if spec.max_nodes else spec.nodes
    return dict(json.loads(json.dumps(options)))
