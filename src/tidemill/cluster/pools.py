"""Chooses a job's pool. On the cloud that is a registered one, which holds the job's launch settings."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from tidemill.client.client import Client
from tidemill.cluster.settings import Settings
from tidemill.config.jobs.parsing import parse_options
from tidemill.config.providers import capabilities_of
from tidemill.model.spec import JobRequest
from tidemill.schema import wire

_OWN_LOCAL_POOL = "cluster-local"  # registered, and so listed only while it has a node


def local_pools(client: Client) -> set[str]:
    is_local = {p.name: capabilities_of(p.provider).is_controller_host for p in client.status().pools}
    return {name for name in (*is_local, _OWN_LOCAL_POOL) if is_local.get(name, True)}


def host_pools(client: Client) -> set[str]:
    return {pool.name for pool in client.status().pools if capabilities_of(pool.provider).has_hosts}


def shared_pools(client: Client) -> set[str]:
    """Those where a task is only a folder, on a machine that stays as it is."""
    return local_pools(client) | host_pools(client)


def some_local_pool(client: Client) -> str:
    """One of the config's, or else one that is added for the purpose."""
    if configured := local_pools(client) - {_OWN_LOCAL_POOL}:
        return min(configured)
    client.register_pool(_OWN_LOCAL_POOL, {"provider": "local"})
    return _OWN_LOCAL_POOL


def rented_pools(client: Client) -> set[str]:
    """Those whose machines are the job's alone, so that their system is the job's to change."""
    return {pool.name for pool in client.status().pools if capabilities_of(pool.provider).owns_machines}


def choose_pool(
    client: Client, user: str, settings: Settings, options: Mapping[str, Any], launch: Mapping[str, Any]
) -> str:
    base = options.get("pool") or _first_that_suits(client, settings, options)
    if base in shared_pools(client):
        return base
    pool = {"base": base, **launch}
    digest = hashlib.sha256(json.dumps([user, pool], sort_keys=True, default=str).encode()).hexdigest()
    name = f"{base[:80]}-{digest[:12]}"
    client.register_pool(name, pool)
    return name


def _first_that_suits(client: Client, settings: Settings, options: Mapping[str, Any]) -> str:
    # Naming any type passes over the shared pools, unless the queue has no other.
    wanted = {"instance_type": "*", **options} if settings.asks_for_cloud else options
    request = wire.request_to_json(JobRequest(parse_options(None, {**wanted, "secret": None}).spec))
    client.status()  # the next call is not repeated, so the controller must be there
    return str(client.connection.call("POST", "/placements", request, resend=False)["pool"])
