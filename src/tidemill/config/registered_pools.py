"""Pools that programs register for their own machines, kept as one private file each."""

from __future__ import annotations

import contextlib
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tidemill.common.filesystem import write_atomically
from tidemill.config.home import PRIVATE_MODE, Home
from tidemill.config.pools import POOL_NAME, build_pool
from tidemill.config.providers import ONLY_ADMINS, definition_of
from tidemill.config.settings import PoolConfig
from tidemill.config.value_types import BadValue, spelling
from tidemill.inputs.names import shown
from tidemill.inputs.scalars import is_null
from tidemill.inputs.text import read_bytes
from tidemill.model.errors import ConflictError, ForbiddenError, InputError, StoreError
from tidemill.model.resources import MIB

MAX_REGISTERED_POOLS = 1000
MAX_POOL_FILE_BYTES = 4 * MIB
_SUFFIX = ".json"

_log = logging.getLogger(__name__)


def pool_files(home: Home) -> list[Path]:
    with contextlib.suppress(OSError):
        return sorted(path for path in home.pools_dir.iterdir() if path.name.endswith(_SUFFIX))
    return []


def read_pools(home: Home, configured: Mapping[str, PoolConfig]) -> dict[str, PoolConfig]:
    """Leaves out a pool that no longer fits config.yaml, so that none can keep that file from loading."""
    pools = {}
    for path in pool_files(home):
        if path.stem in configured:
            continue
        try:
            settings = json.loads(read_bytes(path, MAX_POOL_FILE_BYTES))
            pools[path.stem] = build_pool(path.stem, settings, configured, registered=True)
        except ValueError as error:
            _log.info("The registered pool %s is ignored: %s", path.stem, error)
    return pools


def register(
    home: Home,
    name: str,
    settings: Mapping[str, object],
    configured: Mapping[str, PoolConfig],
    *,
    trusted: bool,
) -> PoolConfig:
    try:
        name = POOL_NAME.read(name)
        content = _as_json(settings)
        pool = build_pool(name, json.loads(content), configured, registered=True)
    except BadValue as problem:
        raise InputError(f"Pool {shown(name)}: {problem}") from None
    if name in configured:
        raise ConflictError(f"config.yaml already has a pool {shown(name)}. Choose another name.")
    path = home.pools_dir / f"{name}{_SUFFIX}"
    previous = _previous_content(path)
    if not trusted:
        _check_untrusted(name, pool.provider, content, previous)
    if previous is None and len(pool_files(home)) >= MAX_REGISTERED_POOLS:
        raise ConflictError(
            f"{MAX_REGISTERED_POOLS} pools are registered, which is the limit. "
            f"Delete the files of those no longer used from {home.pools_dir}."
        )
    if content != previous:
        home.ensure()
        _write_privately(path, content)
    return pool


def _check_untrusted(name: str, provider: str, content: str, previous: str | None) -> None:
    if refusal := _refusal(json.loads(content), provider):
        raise ForbiddenError(refusal)
    if previous is None or previous == content:
        return
    with contextlib.suppress(ValueError, TypeError, AttributeError):  # a damaged file shows no owner
        if _refusal(json.loads(previous), provider):
            raise ForbiddenError(f"The pool {shown(name)} was registered by an admin. Choose another name.")
    raise ForbiddenError(
        f"The pool {shown(name)} exists with other settings, and others may rely on them. "
        "Only an admin may replace it. Choose another name."
    )


def _as_json(settings: object) -> str:
    try:
        return json.dumps(settings, sort_keys=True, indent=1)
    except (TypeError, ValueError, RecursionError):
        raise BadValue("settings may hold only text, numbers, truth values, lists and mappings.") from None


def _refusal(settings: Mapping[str, Any], provider: str) -> str:
    has_base = not is_null(settings.get(spelling(settings, "base")))
    return definition_of(provider).refuse_untrusted(settings) if has_base else ONLY_ADMINS


def _previous_content(path: Path) -> str | None:
    try:
        return read_bytes(path, MAX_POOL_FILE_BYTES).decode(errors="replace")
    except InputError:
        return None


def _write_privately(path: Path, content: str) -> None:
    try:
        path.parent.mkdir(mode=PRIVATE_MODE, exist_ok=True)
        write_atomically(path, content)
    except OSError as error:
        raise StoreError(f"Cannot write {path}: {error.strerror}. Check the disk, and try again.") from None
