"""Makes a pool from its settings: defaults, inheritance, and the checks that span several keys."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tidemill.config.kinds import Kind, Problem, expected, record, spelling
from tidemill.config.pool_keys import BASE, COMMON_KEYS, CREDENTIALS, EC2_KEYS, KEYS_OF, LOCAL_KEYS, PROVIDER
from tidemill.config.settings import EC2, LOCAL, PoolConfig
from tidemill.inputs.names import fold, shown, suggest
from tidemill.inputs.scalars import is_null

LOCAL_DEFAULTS: Mapping[str, Any] = {"max_nodes": 1, "keep_stopped_s": 0.0}
_ZONE_ID = re.compile(r".+-az[0-9]+")
_ALL_KEYS = record([*COMMON_KEYS, *LOCAL_KEYS, *EC2_KEYS, CREDENTIALS])


def _schema_of(provider: str) -> dict[str, Any]:
    schema = record([*COMMON_KEYS, *KEYS_OF[provider]]).schema
    spellings = [word for word in PROVIDER.kind.schema["enum"] if PROVIDER.kind.read(word) == provider]
    schema["properties"]["provider"]["enum"] = spellings
    return {**schema, "anyOf": [{"required": [PROVIDER.name]}, {"required": [BASE.name]}]}


# A pool is checked once its base is known, so this only passes the settings on.
UNCHECKED_POOL = Kind(lambda settings: settings, {"anyOf": [_schema_of(provider) for provider in KEYS_OF]})


def build_pool(
    name: str, settings: object, bases: Mapping[str, PoolConfig], *, registered: bool
) -> PoolConfig:
    if not isinstance(settings, Mapping):
        raise expected("a pool's settings, such as {provider: local}", settings)
    values = _ALL_KEYS.read(settings)
    start = _starting_point(name, values, bases)
    _refuse_foreign_keys(settings, start.provider)
    if "credentials" in values and not registered:
        raise Problem(
            "keys do not belong in this file. Put them in an AWS profile, and name it with 'profile:'.",
            spelling(settings, "credentials"),
        )
    if start.provider == EC2:
        _fill_ec2_defaults(values, start)
    pool = replace(start, **values, registered=registered)
    try:
        _check(pool, bases.get(pool.base or ""))
    except Problem as problem:
        raise Problem(problem.message, *(spelling(settings, str(key)) for key in problem.path)) from None
    return pool


def _starting_point(name: str, values: Mapping[str, Any], bases: Mapping[str, PoolConfig]) -> PoolConfig:
    if "base" not in values:
        if "provider" not in values:
            raise Problem("'provider' is missing. Add 'provider: local' or 'provider: ec2'.")
        return PoolConfig(name, values["provider"], **(LOCAL_DEFAULTS if values["provider"] == LOCAL else {}))
    base = bases.get(values["base"])
    if base is None:
        raise Problem(
            f"no pool {shown(values['base'])} comes before this one. {suggest(values['base'], bases)}", "base"
        )
    if base.base:
        raise Problem(f"{shown(base.name)} has a base itself. Use {shown(base.base)}.", "base")
    if values.get("provider", base.provider) != base.provider:
        raise Problem(f"the base's provider is {base.provider}. Leave this key out.", "provider")
    return replace(base, name=name, min_nodes=0)


def _refuse_foreign_keys(settings: Mapping[Any, object], provider: str) -> None:
    other, keys = (EC2, (*EC2_KEYS, CREDENTIALS)) if provider == LOCAL else (LOCAL, LOCAL_KEYS)
    foreign = {fold(word) for key in keys for word in (key.name, *key.aliases)}
    for key, value in settings.items():
        if fold(str(key)) in foreign and not is_null(value):
            hint = "" if provider == LOCAL else " An ec2 pool's machines are chosen with instance_types."
            raise Problem(
                f"this key is for {other} pools, and this pool is {provider}. Remove it.{hint}", str(key)
            )


def _fill_ec2_defaults(values: dict[str, Any], start: PoolConfig) -> None:
    is_implied = "arch" not in values and (values.get("instance_types") or values.get("image"))
    if values.get("arch") == "any" or is_implied:
        values["arch"] = None
    elif not start.base and "base" not in values:
        values.setdefault("arch", "x86_64")
    if "region" not in values and not start.region:
        values["region"] = _usual_region(values.get("profile"))
    if start.launch_overrides and "launch_overrides" in values:
        values["launch_overrides"] = {**start.launch_overrides, **values["launch_overrides"]}


def _usual_region(profile: str | None) -> str:
    """Fixed at loading, so that a machine is always looked for in the region that it was launched in."""
    region = os.environ.get("AWS_DEFAULT_REGION") or os.environ.get("AWS_REGION")
    if not region:
        from botocore.exceptions import BotoCoreError
        from botocore.session import Session

        try:
            region = Session(profile=profile).get_config_variable("region")
        except BotoCoreError:
            region = None
    if not region:
        raise Problem(
            "'region' is missing, and your AWS settings name none. Add one, such as 'region: us-east-1'."
        )
    return region


def _check(pool: PoolConfig, base: PoolConfig | None) -> None:
    if pool.min_nodes > pool.max_nodes:
        raise Problem(
            f"{pool.min_nodes} is above max_nodes, {pool.max_nodes}. Lower it, or raise that.", "min_nodes"
        )
    if base and pool.max_nodes > base.max_nodes:
        raise Problem(
            f"this pool shares the {base.max_nodes} nodes of its base. Raise that limit.", "max_nodes"
        )
    if pool.gpu_model and pool.gpus == 0:
        raise Problem("the pool has 'gpus: 0'. Remove one of the two.", "gpu_model")
    if pool.profile and pool.credentials:
        raise Problem("the pool also has a profile. Give one of the two.", "credentials")
    for zone in pool.zones:
        if not zone.startswith(pool.region or "") and not _ZONE_ID.fullmatch(zone):
            raise Problem(
                f"{shown(zone)} is not in {pool.region}. Give zones such as {pool.region}a.", "zones"
            )
