"""Makes a pool from its settings: the keys that every pool has, its provider's keys, and inheritance."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tidemill.config.limits import MAX_ARGUMENT_BYTES
from tidemill.config.providers import PROVIDERS, SYNONYMS, definition_of
from tidemill.config.settings import PoolConfig
from tidemill.config.units import duration
from tidemill.config.value_types import (
    BadValue,
    Setting,
    ValueType,
    choice,
    expected,
    name,
    record,
    spelling,
    text,
    whole,
)
from tidemill.inputs.names import fold, shown, suggest
from tidemill.inputs.scalars import is_null

MAX_POOL_NODES = 100_000
POOL_NAME = name("a name of letters, digits, '.', '_' and '-'", r"\w[\w.\-]*", 100)
_BASE = Setting("base", POOL_NAME, "A pool whose settings this one inherits, and whose max_nodes it shares.")
COMMON_KEYS = (
    Setting("min_nodes", whole(0, MAX_POOL_NODES), "Nodes that stay up with nothing to do."),
    Setting("max_nodes", whole(0, MAX_POOL_NODES), "The most nodes at a time."),
    Setting("idle_timeout", duration(), "How long an idle node waits for work."),
    Setting("boot_timeout", duration(1), "How long a node may take to answer at first."),
    Setting("lost_after", duration(1), "How long a node may be silent before it is given up."),
    Setting(
        "overflow_after", duration(), "How long a job waits for room here before it tries the next pool."
    ),
    Setting("setup", text(MAX_ARGUMENT_BYTES), "A shell script, run once on each node before its first job."),
    Setting("setup_timeout", duration(1), "How long setup may take."),
    Setting("environment", choice("auto", "none"), "The default of --environment, for jobs with no --image."),
)


def pool_schema() -> dict[str, Any]:
    one_of_them = {"anyOf": [{"required": ["provider"]}, {"required": ["base"]}]}
    return {"anyOf": [record(_public_keys(provider)).schema | one_of_them for provider in PROVIDERS]}


def build_pool(
    name: str, settings: object, bases: Mapping[str, PoolConfig], *, registered: bool
) -> PoolConfig:
    if not isinstance(settings, Mapping):
        raise expected("a pool's settings, such as {provider: local}", settings)
    start = replace(_starting_point(name, settings, bases), registered=registered)
    values = _reader(start.provider, bool(start.base)).read(_without_foreign_keys(settings, start.provider))
    try:
        pool = definition_of(start.provider).configure(start, values)
        _check_node_counts(pool, bases.get(pool.base or ""))
    except BadValue as problem:
        raise BadValue(problem.message, *(spelling(settings, str(key)) for key in problem.path)) from None
    return pool


def _provider_key(*providers: str) -> Setting:
    synonyms = {word: meaning for word, meaning in SYNONYMS.items() if meaning in providers}
    places = " or ".join(PROVIDERS)
    return Setting("provider", choice(*providers, **synonyms), f"Where the machines are: {places}.")


def _public_keys(provider: str) -> list[Setting]:
    return [_provider_key(provider), _BASE, *COMMON_KEYS, *definition_of(provider).keys]


@functools.cache
def _reader(provider: str, has_base: bool) -> ValueType:
    keys = [*_public_keys(provider), *definition_of(provider).private_keys]
    return record([key._replace(required=key.required and not has_base) for key in keys])


@functools.cache
def _spellings(provider: str) -> set[str]:
    return set(map(fold, _reader(provider, False).schema["properties"]))


def _owners(key: object) -> list[str]:
    return [provider for provider in PROVIDERS if fold(str(key)) in _spellings(provider)]


def _starting_point(name: str, settings: Mapping[Any, object], bases: Mapping[str, PoolConfig]) -> PoolConfig:
    origin = {key: value for key, value in settings.items() if fold(str(key)) in ("provider", "base")}
    values = record([_provider_key(*PROVIDERS), _BASE]).read(origin)
    if not values:
        if misspelt := [str(key) for key in settings if not _owners(key)]:
            known = dict.fromkeys(key.name for provider in PROVIDERS for key in _public_keys(provider))
            raise BadValue(f"unknown key. {suggest(misspelt[0], known)}", misspelt[0])
        choices = " or ".join(f"'provider: {provider}'" for provider in PROVIDERS)
        raise BadValue(f"'provider' is missing. Add {choices}.")
    if "base" not in values:
        return definition_of(values["provider"]).pool_type(name, values["provider"])
    base = bases.get(values["base"])
    if base is None:
        raise BadValue(
            f"no pool {shown(values['base'])} comes before this one. {suggest(values['base'], bases)}", "base"
        )
    if base.base:
        raise BadValue(f"{shown(base.name)} has a base itself. Use {shown(base.base)}.", "base")
    if values.get("provider", base.provider) != base.provider:
        raise BadValue(f"the base's provider is {base.provider}. Leave this key out.", "provider")
    return replace(base, name=name, base=base.name, min_nodes=0)


def _without_foreign_keys(settings: Mapping[Any, object], provider: str) -> dict[Any, object]:
    """Another provider's key is refused, unless it has no value."""
    foreign = [key for key in settings if fold(str(key)) not in _spellings(provider) and _owners(key)]
    for key in foreign:
        if not is_null(settings[key]):
            message = f"this key is for {' or '.join(_owners(key))} pools, and this pool is {provider}."
            raise BadValue(
                f"{message} Remove it. {definition_of(provider).foreign_key_hint}".strip(), str(key)
            )
    return {key: value for key, value in settings.items() if key not in foreign}


def _check_node_counts(pool: PoolConfig, base: PoolConfig | None) -> None:
    if pool.min_nodes > pool.max_nodes:
        raise BadValue(
            f"{pool.min_nodes} is above max_nodes, {pool.max_nodes}. Lower it, or raise that.", "min_nodes"
        )
    if base and pool.max_nodes > base.max_nodes:
        raise BadValue(
            f"this pool shares the {base.max_nodes} nodes of its base. Raise that limit.", "max_nodes"
        )
