"""Asks the controller for what EC2Cluster's arguments imply: a pool of their own, and whole machines."""

from __future__ import annotations

import hashlib
import json
import logging
from collections.abc import Mapping
from typing import Any

from tidemill.client.client import Client
from tidemill.config.jobs.parsing import parse_options
from tidemill.integrations.dask.arguments import ClusterArguments
from tidemill.model.errors import InputError
from tidemill.model.spec import JobRequest
from tidemill.schema import wire

MEMORY_SHARE = 0.95  # a machine may turn out to have a little less than is expected
_ROUTING = ("pool", "queue", "market", "instance_type", "gpus", "cpus", "memory")

_log = logging.getLogger("tidemill")


def machine_options(client: Client, arguments: ClusterArguments) -> dict[str, Any]:
    """The job's options, completed. Raises InputError."""
    options = dict(arguments.options)
    if arguments.pool:
        options["pool"] = _derived_pool(client, options, arguments.pool)
        options.pop("queue", None)
    # The type is paid for whole, so the workers get all of it unless they are given less.
    if "instance_type" in options and "cpus" not in options and not arguments.states_needs:
        placement = _placement(client, options)
        if placement.get("machine_cpus") and placement["instance_type"] == options["instance_type"]:
            whole = {
                "cpus": placement["machine_cpus"],
                "memory": int(placement["machine_memory_bytes"] * MEMORY_SHARE),
                "gpus": int(placement["machine_gpus"]),
            }
            options = {name: amount for name, amount in whole.items() if amount} | options
            _log.warning(
                "Each node of this Dask cluster is a whole %s, with %g cpus, at $%g an hour. "
                "To leave room on it for other jobs, give cpus and memory.",
                *(placement["instance_type"], whole["cpus"], placement["hourly_usd"]),
            )
    return options


def _derived_pool(client: Client, options: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    """It shares its base's other settings and its max_nodes."""
    try:
        # Naming any type passes over the local pools.
        base = options.get("pool") or _placement(client, {"instance_type": "*", **options})["pool"]
        pool = {"base": base, **settings}
        digest = hashlib.sha256(json.dumps(pool, sort_keys=True, default=str).encode()).hexdigest()
        name = f"{base[:80]}-dask-{digest[:12]}"
        client.register_pool(name, pool)
    except InputError as error:
        raise InputError(
            f"The arguments that set an EC2 pool's {', '.join(settings)} cannot be used. {error}"
        ) from None
    return name


def _placement(client: Client, options: Mapping[str, Any]) -> dict[str, Any]:
    spec = parse_options(["true"], {name: options[name] for name in _ROUTING if name in options}).spec
    return dict(client.connection.post("/placements", wire.request_to_json(JobRequest(spec))))
