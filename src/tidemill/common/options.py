"""How a job option is declared: as a field of the class that belongs to whoever acts on it.

The classes are `AgentOptions`, `JobSpec` for the controller, and `ClientOptions`. The flag, the keys of
jobs.yaml and of a project's defaults, the schemas and the server's checks are all made from that field.
"""

from __future__ import annotations

import dataclasses
import re
from typing import Any, Literal, NamedTuple, TypeVar, cast

_T = TypeVar("_T")

# --help lists the options in this order.
Topic = Literal["needs", "queueing", "attempts", "arrays", "files", "variables", "software", "holds"]
Place = Literal["command line", "jobs file", "project", "api"]


class Option(NamedTuple):
    topic: Topic
    syntax: str  # how its value is written: a key of SYNTAXES, in config/jobs/syntaxes.py
    help: str
    default: Any
    bounds: tuple[Any, ...]  # the least and the most, in base units; or the choices
    names: tuple[str, ...]  # its name, then other spellings; by default the field's name without its unit
    metavar: str  # for --help, in place of its syntax's
    flag_help: str  # for --help, where the flag is used otherwise than the key
    not_in: tuple[Place, ...]  # where it cannot be given; Python takes every option
    attribute: str = ""

    @property
    def name(self) -> str:
        return self.names[0] if self.names else re.sub("_(s|bytes)$", "", self.attribute)


def option(
    topic: Topic,
    syntax: str,
    help: str,
    default: _T,
    bounds: tuple[Any, ...] = (),
    *,
    names: tuple[str, ...] = (),
    metavar: str = "",
    flag_help: str = "",
    not_in: tuple[Place, ...] = (),
) -> _T:
    metadata = {Option: Option(topic, syntax, help, default, bounds, names, metavar, flag_help, not_in)}
    if isinstance(default, dict):
        return cast(_T, dataclasses.field(default_factory=default.copy, metadata=metadata))
    return dataclasses.field(default=default, metadata=metadata)


def declared_in(cls: Any) -> list[Option]:
    fields = dataclasses.fields(cls)
    return [each.metadata[Option]._replace(attribute=each.name) for each in fields if Option in each.metadata]
