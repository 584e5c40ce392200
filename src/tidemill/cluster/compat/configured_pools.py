"""What this home's config.yaml says about the pools that rent machines."""

from __future__ import annotations

from tidemill.client.client import Client
from tidemill.cluster.settings import Settings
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


def pool_for(client: Client, settings: Settings) -> PoolConfig | None:
    """The first that such a job could go to. If it names a zone, the first in that zone's region."""
    pools = renting_pools(client, settings.job.get("pool"), settings.job.get("queue"))
    zone = str(settings.launch.get("zones", [""])[0])
    near = [each for each in pools if zone.startswith(tuple(each.by_region))]
    return next(iter(near or pools), None)


def is_open_to_any_type(pool: PoolConfig) -> bool:
    return not pool.base and not getattr(pool, "instance_types", True)
