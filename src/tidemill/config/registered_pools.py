"""Pools that programs register for their own machines, kept as one private file each."""

from __future__ import annotations

import json
import logging
import os
import tempfile
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tidemill.config.home import PRIVATE_MODE, Home
from tidemill.config.kinds import Problem, spelling
from tidemill.config.pool_keys import POOL_NAME
from tidemill.config.pools import build_pool
from tidemill.config.settings import EC2, Credentials, Disk, PoolConfig
from tidemill.inputs.names import fold, shown
from tidemill.inputs.text import read_text
from tidemill.model.errors import ConflictError, ForbiddenError, InputError, StoreError
from tidemill.model.resources import MIB

MAX_REGISTERED_POOLS = 1000
MAX_POOL_FILE_BYTES = 4 * MIB
# What a team server's user may choose. The account, network, role and limits stay the administrator's.
UNTRUSTED_KEYS = (
    *("image", "image_owner", "zones", "market", "disk", "user_data", "monitoring", "placement_group"),
    *("ssh_user", "efs", "launch_overrides"),
)
UNTRUSTED_OVERRIDES = ("BlockDeviceMappings",)
_SUFFIX = ".json"

_log = logging.getLogger(__name__)


def pool_files(home: Home) -> list[Path]:
    try:
        return [
            home.pools_dir / entry for entry in sorted(os.listdir(home.pools_dir)) if entry.endswith(_SUFFIX)
        ]
    except OSError:
        return []


def read_pools(home: Home, configured: Mapping[str, PoolConfig]) -> dict[str, PoolConfig]:
    """Leaves out a pool that no longer fits config.yaml, so that none can keep that file from loading."""
    pools = {}
    for path in pool_files(home):
        if path.stem in configured:
            continue
        try:
            settings = json.loads(read_text(path, MAX_POOL_FILE_BYTES))
            pools[path.stem] = build_pool(path.stem, settings, configured, registered=True)
        except (Problem, ValueError) as error:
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
        stored = json.loads(content)
        pool = build_pool(name, stored, configured, registered=True)
    except Problem as problem:
        raise InputError(f"Pool {shown(name)}: {problem}") from None
    if name in configured:
        raise ConflictError(f"config.yaml already has a pool {shown(name)}. Choose another name.")
    path = home.pools_dir / f"{name}{_SUFFIX}"
    previous = _previous_content(path)
    if not trusted:
        _check_untrusted(stored, pool, previous)
    if previous is None and len(pool_files(home)) >= MAX_REGISTERED_POOLS:
        raise ConflictError(
            f"{MAX_REGISTERED_POOLS} pools are registered, which is the limit. "
            f"Delete the files of those no longer used from {home.pools_dir}."
        )
    if content != previous:
        home.ensure()
        _write_privately(path, content)
    return pool


def _as_json(settings: object) -> str:
    def plain(value: object) -> object:
        if isinstance(value, Disk):
            return {
                "size": value.size_bytes,
                "type": value.type,
                "iops": value.iops,
                "throughput": value.throughput,
            }
        if isinstance(value, Credentials):
            return asdict(value)
        if isinstance(value, Mapping):
            return dict(value)
        raise TypeError

    try:
        return json.dumps(settings, sort_keys=True, indent=1, default=plain)
    except (TypeError, ValueError, RecursionError):
        raise Problem("settings may hold only text, numbers, truth values, lists and mappings.") from None


def _check_untrusted(settings: Mapping[str, Any], pool: PoolConfig, previous: str | None) -> None:
    if not pool.base or pool.provider != EC2:
        raise ForbiddenError(
            "Only an admin may register a pool that has no ec2 pool as its 'base'. Name one."
        )
    overrides = settings.get(spelling(settings, "launch_overrides")) or {}
    if refused := _beyond_untrusted(settings) or [key for key in overrides if key not in UNTRUSTED_OVERRIDES]:
        raise ForbiddenError(
            f"Only an admin may set {shown(refused[0])} on a pool. You may set: "
            f"{', '.join(UNTRUSTED_KEYS)} (its {', '.join(UNTRUSTED_OVERRIDES)} only)."
        )
    if _keeps_a_volume(overrides.get("BlockDeviceMappings")):
        raise ForbiddenError("Only an admin may keep a volume after its machine. Remove DeleteOnTermination.")
    if previous is not None and _is_admins(previous):
        raise ForbiddenError(f"The pool {shown(pool.name)} was registered by an admin. Choose another name.")
    if previous is not None and previous != _as_json(settings):
        raise ForbiddenError(
            f"The pool {shown(pool.name)} exists with other settings, and others may rely on them. "
            "Only an admin may replace it. Choose another name."
        )


def _keeps_a_volume(mappings: object) -> bool:
    entries = mappings if isinstance(mappings, list) else []
    volumes = [entry.get("Ebs") for entry in entries if isinstance(entry, dict)]
    return any(isinstance(volume, dict) and not volume.get("DeleteOnTermination", True) for volume in volumes)


def _beyond_untrusted(settings: Mapping[str, Any]) -> list[str]:
    allowed = {fold(key) for key in ("provider", "base", "zone", *UNTRUSTED_KEYS)}
    return [key for key, value in settings.items() if value is not None and fold(key) not in allowed]


def _is_admins(content: str) -> bool:
    try:
        settings = json.loads(content)
        return spelling(settings, "base") not in settings or bool(_beyond_untrusted(settings))
    except (ValueError, TypeError, AttributeError):
        return False


def _previous_content(path: Path) -> str | None:
    try:
        return read_text(path, MAX_POOL_FILE_BYTES)
    except InputError:
        return None


def _write_privately(path: Path, content: str) -> None:
    try:
        path.parent.mkdir(mode=PRIVATE_MODE, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(dir=path.parent, suffix=".part")
        try:
            with open(descriptor, "w", encoding="utf-8") as file:
                file.write(content)
                file.flush()
                os.fsync(descriptor)
            os.replace(temporary, path)
        finally:
            Path(temporary).unlink(missing_ok=True)
    except OSError as error:
        raise StoreError(f"Cannot write {path}: {error.strerror}. Check the disk, and try again.") from None
