"""What this home's config.yaml says about the pools that rent machines."""

from __future__ import annotations

from tidemill.client.client import Client
from tidemill.config.loader import load_config
from tidemill.config.providers import capabilities_of
from tidemill.config.settings import PoolConfig
from tidemill.model.spec import DEFAULT_QUEUE


def renting_pools(client: Client, pool: str | None = None, queue: str | None = None) -> list[PoolConfig]:
    """Those that such a job could go to, in order. A team server's config is not known here."""
    if client.connection.url:
        return []
    config = load_config(client.connection.home)
    names = [pool] if pool else config.queues.get(queue or DEFAULT_QUEUE, ())
    pools = [config.pools[name] for name in names if name in config.pools]
    return [each for each in pools if capabilities_of(each.provider).owns_machines]


def pool_open_to_any_type(client: Client, pool: str | None, queue: str | None) -> str | None:
    """The first pool that such a job could go to, if that has no list of instance types."""
    pools = renting_pools(client, pool, queue)
    is_open = pools and not pools[0].base and not getattr(pools[0], "instance_types", True)
    return pools[0].name if is_open else None
