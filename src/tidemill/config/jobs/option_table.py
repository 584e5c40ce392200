"""Every job option, gathered from its declaration, with the check of its value."""

from __future__ import annotations

from typing import get_args

from tidemill.common.options import Option, Place, Topic, declared_in
from tidemill.config.jobs.client_options import ClientOptions
from tidemill.config.jobs.syntaxes import SYNTAXES
from tidemill.config.kinds import Field, record
from tidemill.config.units import describe_duration
from tidemill.model.spec import JobSpec

SPEC_OPTIONS = declared_in(JobSpec)
CLIENT_OPTIONS = declared_in(ClientOptions)
JOB_OPTIONS = sorted(SPEC_OPTIONS + CLIENT_OPTIONS, key=lambda option: get_args(Topic).index(option.topic))


def _key(option: Option) -> Field:
    text = option.help
    if option.syntax == "duration" and option.default is not None:
        text += f" Default: {describe_duration(option.default)}."
    elif (
        option.syntax in ("number", "whole")
        and option.default is not None
        and option.default >= option.bounds[0]
    ):
        text += f" Default: {option.default:g}."
    kind = SYNTAXES[option.syntax].kind(*option.bounds)
    return Field(option.name, kind, text, option.attribute, option.names[1:])


KEYS = {option.name: _key(option) for option in JOB_OPTIONS}
ALL_KEYS = record(list(KEYS.values()))


def keys_in(place: Place) -> dict[str, Field]:
    return {option.name: KEYS[option.name] for option in JOB_OPTIONS if place not in option.not_in}
