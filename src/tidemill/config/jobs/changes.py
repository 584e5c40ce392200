"""The options that `update` and `retry` may change, and the spec that results."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tidemill.common.agent_options import RESUMABLE_GRACE_S
from tidemill.common.formatting import describe_bytes
from tidemill.config.jobs.client_options import ClientOptions
from tidemill.config.jobs.given_options import describe_options, options_of
from tidemill.config.jobs.option_table import ALL_KEYS, JOB_OPTIONS
from tidemill.config.jobs.parsing import flag_error, need_of
from tidemill.config.units import describe_duration
from tidemill.config.value_types import BadValue
from tidemill.inputs.names import shown
from tidemill.model.errors import InputError
from tidemill.model.resources import MILLI
from tidemill.model.spec import JobSpec

_PLACING = ("queue", "priority", "pool", "market", "instance_type", "exclusive", "queue_timeout")
_LIMITS = ("timeout", "max_gpu_idle", "grace", "retries", "keep_on_failure")
CHANGEABLE = {
    each.name: each for each in JOB_OPTIONS if each.topic == "needs" or each.name in (*_PLACING, *_LIMITS)
}
_NEED_FIELDS = {each.attribute for each in CHANGEABLE.values() if each.topic == "needs"}
_DESCRIBERS: dict[str, Callable[[float], str]] = {"duration": describe_duration, "size": describe_bytes}


@dataclass(frozen=True)
class OptionChange:
    values: Mapping[str, Any] = field(default_factory=dict)  # by attribute, checked and in base units
    described: Mapping[str, Any] = field(default_factory=dict)  # by name, for `show`; None where unset

    def __bool__(self) -> bool:
        return bool(self.values)

    @property
    def timeout_only(self) -> OptionChange:
        """The part that a running job can take."""
        if "timeout" not in self.described:
            return OptionChange()
        return OptionChange({"timeout_s": self.values["timeout_s"]}, {"timeout": self.described["timeout"]})

    def applied_to(self, spec: JobSpec) -> JobSpec:
        """As if the job had been submitted with these options in place of its own."""
        if not self:
            return spec
        options = {**options_of(spec), **self.described}
        if not _NEED_FIELDS.isdisjoint(self.values):
            spec = self._with_needs(spec, options)
        options = {name: value for name, value in options.items() if value is not None}
        own = {name: value for name, value in self.values.items() if name not in _NEED_FIELDS}
        spec = replace(spec, **own, options=json.dumps(options))
        is_grace_unset = self.described.get("grace", spec.grace_s) is None
        return replace(spec, grace_s=RESUMABLE_GRACE_S) if is_grace_unset and spec.resumable else spec

    def _with_needs(self, spec: JobSpec, options: dict[str, Any]) -> JobSpec:
        need = spec.need
        follows_cpus = "cpus" in self.values and options.get("memory") is None
        client = ClientOptions(
            cpus=need.millicpus / MILLI,
            memory_bytes=None if follows_cpus else need.memory_bytes,
            scratch_bytes=need.scratch_bytes,
            gpus=(need.milligpus, need.gpu_model) if need.milligpus else None,
            gpu_memory_bytes=need.gpu_memory_bytes,
            nodes=(spec.nodes, spec.max_nodes or spec.nodes),
        )
        if "gpus" in self.values and not (self.values["gpus"] or [0])[0]:
            client.gpu_memory_bytes, options["gpu_memory"] = 0, self.described.get("gpu_memory")
        client = replace(client, **{name: self.values[name] for name in _NEED_FIELDS & self.values.keys()})
        least, most = client.nodes
        return replace(
            spec,
            need=need_of(client),
            cpus_stated=self.described["cpus"] is not None if "cpus" in self.values else spec.cpus_stated,
            nodes=least,
            max_nodes=most if most > least else 0,
        )


def read_change(options: Mapping[str, object], unset: Sequence[str] = ()) -> OptionChange:
    """Options are written as for a submit. Those in `unset` go back to their defaults. Raises InputError."""
    try:
        values: dict[str, Any] = ALL_KEYS.read(options)
    except BadValue as problem:
        raise flag_error(problem) from None
    described = describe_options(options, values)
    for name in (each.removeprefix("--").replace("-", "_") for each in unset):
        if described.get(name) is not None:
            raise InputError(f"{shown(name)} is both given and unset. Keep one of the two.")
        described[name] = None
        if option := CHANGEABLE.get(name):
            values[option.attribute] = option.default
    if fixed := [name for name in (*described, *values.keys() & {"dry_run"}) if name not in CHANGEABLE]:
        raise InputError(
            f"{shown(fixed[0])} is not among the options that can be changed: {', '.join(CHANGEABLE)}. "
            "For any other, submit a new job."
        )
    return OptionChange(values, described)


def differences(before: JobSpec, after: JobSpec) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options that differ, as each was given them. None stands for the default."""
    old, new = options_of(before), options_of(after)
    names = [name for name in CHANGEABLE if old.get(name) != new.get(name)]
    return {x: _with_unit(x, old.get(x)) for x in names}, {x: _with_unit(x, new.get(x)) for x in names}


def _with_unit(name: str, value: object) -> object:
    """A bare number is of seconds or bytes."""
    describe = _DESCRIBERS.get(CHANGEABLE[name].syntax)
    return describe(value) if describe and isinstance(value, int | float) else value
