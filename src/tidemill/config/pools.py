"""Makes a pool from its settings: the keys that every pool has, its provider's keys, and inheritance."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tidemill.config.limits import MAX_ARGUMENT_BYTES
from tidemill.config.providers import PROVIDERS, SYNONYMS, definition_of
from tidemill.config.settings import PoolConfig
from tidemill.config.units import duration
from tidemill.config.value_types import (
    BadValue,
    Setting,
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
    Setting("setup", text(MAX_ARGUMENT_BYTES), "A shell script, run once on each node before its first job."),
    Setting("setup_timeout", duration(1), "How long setup may take."),
    Setting("environment", choice("auto", "none"), "The default of --environment, for jobs with no --image."),
)


def pool_schema() -> dict[str, Any]:
    schemas = []
    for provider in PROVIDERS:
        schema = record([*_origin_keys(), *COMMON_KEYS, *definition_of(provider).keys]).schema
        synonyms = [word for word, meaning in SYNONYMS.items() if meaning == provider]
        schema["properties"]["provider"]["enum"] = [provider, *synonyms]
        schemas.append({**schema, "anyOf": [{"required": [key.name]} for key in _origin_keys()]})
    return {"anyOf": schemas}


def build_pool(
    name: str, settings: object, bases: Mapping[str, PoolConfig], *, registered: bool
) -> PoolConfig:
    if not isinstance(settings, Mapping):
        raise expected("a pool's settings, such as {provider: local}", settings)
    start = _starting_point(name, settings, bases)
    keys = [key._replace(required=key.required and not start.base) for key in _keys_of(start.provider)]
    values = record(keys).read(_without_foreign_keys(settings, start.provider))
    try:
        pool = definition_of(start.provider).configure(replace(start, registered=registered), values)
        _check_node_counts(pool, bases.get(pool.base or ""))
    except BadValue as problem:
        raise BadValue(problem.message, *(spelling(settings, str(key)) for key in problem.path)) from None
    return pool


def _origin_keys() -> tuple[Setting, Setting]:
    places = " or ".join(PROVIDERS)
    return Setting("provider", choice(*PROVIDERS, **SYNONYMS), f"Where the machines are: {places}."), _BASE


def _keys_of(provider: str) -> list[Setting]:
    definition = definition_of(provider)
    return [*_origin_keys(), *COMMON_KEYS, *definition.keys, *definition.private_keys]


def _part_for(keys: Sequence[Setting], settings: Mapping[Any, object]) -> dict[Any, object]:
    words = {fold(word) for key in keys for word in (key.name, *key.aliases)}
    return {key: value for key, value in settings.items() if fold(str(key)) in words}


def _starting_point(name: str, settings: Mapping[Any, object], bases: Mapping[str, PoolConfig]) -> PoolConfig:
    values = record(_origin_keys()).read(_part_for(_origin_keys(), settings))
    if not values:
        # A misspelt key is the likelier cause.
        every_key = [key._replace(required=False) for provider in PROVIDERS for key in _keys_of(provider)]
        known = _part_for(every_key, settings)
        record(every_key).read({key: value for key, value in settings.items() if key not in known})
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
    kept, own = dict(settings), _part_for(_keys_of(provider), settings)
    for key, value in settings.items():
        if key in own:
            continue
        others = " or ".join(other for other in PROVIDERS if _part_for(_keys_of(other), {key: value}))
        if others and is_null(value):
            del kept[key]
        elif others:
            message = f"this key is for {others} pools, and this pool is {provider}. Remove it."
            raise BadValue(f"{message} {definition_of(provider).foreign_key_hint}".strip(), str(key))
    return kept


def _check_node_counts(pool: PoolConfig, base: PoolConfig | None) -> None:
    if pool.min_nodes > pool.max_nodes:
        raise BadValue(
            f"{pool.min_nodes} is above max_nodes, {pool.max_nodes}. Lower it, or raise that.", "min_nodes"
        )
    if base and pool.max_nodes > base.max_nodes:
        raise BadValue(
            f"this pool shares the {base.max_nodes} nodes of its base. Raise that limit.", "max_nodes"
        )
