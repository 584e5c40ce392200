"""What the autoscaler would rent now. It changes nothing, starts no controller and does not ask AWS."""

from __future__ import annotations

from dataclasses import dataclass

from tidemill.client.client import Client
from tidemill.client.local_controller.starting import StoppedError
from tidemill.config.loader import load_config
from tidemill.config.pools import build_pool
from tidemill.config.settings import Config, PoolConfig
from tidemill.config.value_types import BadValue
from tidemill.inputs.names import shown
from tidemill.integrations.clearml import fleet
from tidemill.integrations.clearml.credentials import find_access
from tidemill.integrations.clearml.observation import Observation
from tidemill.integrations.clearml.scaling import QueueScaler, Worker
from tidemill.integrations.clearml.server import ClearmlServer, ServerError
from tidemill.integrations.clearml.worker_groups import PoolOptions, WorkerGroup, worker_groups_of
from tidemill.integrations.importers.clearml_file import ClearmlFile
from tidemill.model.errors import InputError
from tidemill.model.offers import ON_DEMAND, SPOT
from tidemill.providers.ec2.catalog.offers import offline_offers
from tidemill.providers.ec2.settings import Ec2Pool


@dataclass(frozen=True)
class PreviewRow:
    queue: str
    resource: str
    pool: str
    instance_type: str
    market: str | None
    hourly_usd: float | None  # of one machine, where the price list has its type
    cap: int
    workers: int
    would_start: int | None


@dataclass(frozen=True)
class Preview:
    waiting: dict[str, int] | None  # tasks by queue; None if ClearML could not be asked
    missing_queues: list[str]
    resources: list[PreviewRow]
    notes: list[str]


def preview(file: ClearmlFile, options: PoolOptions, client: Client) -> Preview:
    config = load_config(client.connection.home)
    client.connection.autostart = False
    providers = {name: pool.provider for name, pool in config.pools.items()}
    if client.connection.url:
        providers = {pool.name: pool.provider for pool in client.status().pools}
    groups = worker_groups_of(file, options, providers)
    notes, observation = [], None
    try:
        observation = Observation.of(ClearmlServer(find_access()), list(file.queues))
    except (InputError, ServerError) as error:
        notes.append(f"The waiting tasks are unknown. {error}")
    try:
        jobs = fleet.worker_jobs(client, groups)
    except StoppedError:
        jobs = []
        if client.connection.home.store_file.exists():
            notes.append("No controller is running, so workers from before are not counted.")
    lines = []
    for group in groups:
        scaler = QueueScaler(file.queues[group.queue], file.max_idle_s, file.max_spin_up_s)
        own, name, start = [job for job in jobs if job.group.queue == group.queue], group.resource.name, None
        if observation:
            workers = [
                Worker(j.view.id, j.group.resource.name, observation.phase(j, j.worker_id)) for j in own
            ]
            start = scaler.decide(observation.tasks(group.queue), workers, 0, 0.0).start[name]
        pool = config.pools.get(group.pool) if options.pool else _own_pool(group)
        machine = (
            (providers[group.pool], None, 0.0)
            if group.is_local
            else _machine(config, pool, group.resource.instance_type)
        )
        present = sum(job.group is group for job in own)
        lines.append(PreviewRow(group.queue, name, group.pool, *machine, scaler.caps[name], present, start))
    if observation is None:
        return Preview(None, [], lines, notes)
    waiting = {queue: len(observation.tasks(queue)) for queue in file.queues}
    return Preview(waiting, [queue for queue in file.queues if queue not in observation.queues], lines, notes)


def _own_pool(group: WorkerGroup) -> PoolConfig:
    try:
        return build_pool(group.pool, group.pool_settings, {}, registered=True)
    except BadValue as problem:
        raise InputError(f"Resource {shown(group.resource.name)}: {problem}") from None


def _machine(
    config: Config, pool: PoolConfig | None, instance_type: str
) -> tuple[str, str | None, float | None]:
    if not isinstance(pool, Ec2Pool):
        return instance_type, None, None
    try:
        offers = offline_offers(config, pool)
    except InputError:
        offers = []
    market = ON_DEMAND if pool.market == ON_DEMAND else SPOT
    prices = (o.hourly_usd for o in offers if (o.instance_type, o.market) == (instance_type, market))
    return instance_type, pool.market, next(prices, None)
