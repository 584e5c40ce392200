"""Every job option, gathered from its declaration, with the check of its value."""

from __future__ import annotations

from typing import get_args

from tidemill.common.options import Option, Place, Topic, declared_in
from tidemill.config.jobs.client_options import ClientOptions
from tidemill.config.jobs.syntaxes import COMMAND, SYNTAXES
from tidemill.config.units import describe_duration
from tidemill.config.value_types import Setting, record
from tidemill.model.spec import JobSpec

SPEC_OPTIONS = declared_in(JobSpec)
CLIENT_OPTIONS = declared_in(ClientOptions)
JOB_OPTIONS = sorted(SPEC_OPTIONS + CLIENT_OPTIONS, key=lambda option: get_args(Topic).index(option.topic))


def _key(option: Option) -> Setting:
    text, default = option.help, option.default
    if option.syntax == "duration" and default is not None:
        text += f" Default: {describe_duration(default)}."
    elif option.syntax in ("number", "whole") and default is not None and default >= option.bounds[0]:
        text += f" Default: {default:g}."
    value_type = SYNTAXES[option.syntax].type(*option.bounds)
    return Setting(option.name, value_type, text, option.attribute, option.names[1:])


KEYS = {option.name: _key(option) for option in JOB_OPTIONS}
COMMAND_KEY = Setting("command", COMMAND, "A list of arguments, or one line for sh -c.", required=True)
ALL_KEYS = record(list(KEYS.values()))


def keys_in(place: Place) -> dict[str, Setting]:
    return {option.name: KEYS[option.name] for option in JOB_OPTIONS if place not in option.not_in}
