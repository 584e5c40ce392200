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
from tidemill.integrations.clearml import fleet, launching
from tidemill.integrations.clearml.credentials import find_access
from tidemill.integrations.clearml.observation import Observation, worker_id_of
from tidemill.integrations.clearml.roles import PoolOptions, WorkerGroup, pool_settings, worker_groups_of
from tidemill.integrations.clearml.scaling import QueueScaler, Worker
from tidemill.integrations.clearml.server import ClearmlServer, ServerError
from tidemill.integrations.importers.clearml_file import ClearmlFile
from tidemill.model.errors import InputError
from tidemill.model.offers import ON_DEMAND, SPOT
from tidemill.providers.ec2.catalog.offers import offline_offers
from tidemill.providers.ec2.settings import Ec2Pool
from tidemill.providers.local.definition import LOCAL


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


def preview(file: ClearmlFile, placement: PoolOptions, client: Client) -> Preview:
    config, roles = load_config(client.connection.home), worker_groups_of(file, placement)
    client.connection.autostart = False
    providers = {name: pool.provider for name, pool in config.pools.items()}
    if client.connection.url:
        providers = {pool.name: pool.provider for pool in client.status().pools}
    is_local = fleet.is_local_pool(placement.pool, providers) if placement.pool else False
    notes, observation = [], None
    try:
        observation = Observation.of(ClearmlServer(find_access()), list(file.queues))
    except (InputError, ServerError) as error:
        notes.append(f"The waiting tasks are unknown. {error}")
    try:
        jobs = fleet.worker_jobs(client, roles)
    except StoppedError:
        jobs = []
        if client.connection.home.store_file.exists():
            notes.append("No controller is running, so workers from before are not counted.")
    lines = []
    for role in roles:
        launching.worker_spec(file, role, placement, is_local=is_local)  # checks it
        scaler = QueueScaler(file.queues[role.queue], file.max_idle_s, file.max_spin_up_s)
        own, name, start = [job for job in jobs if job.role.queue == role.queue], role.resource.name, None
        if observation:
            phases = [observation.phase(job, worker_id_of(job, is_local=is_local)) for job in own]
            workers = [Worker(j.view.id, j.role.resource.name, p) for j, p in zip(own, phases, strict=True)]
            start = scaler.decide(observation.tasks(role.queue), workers, 0, 0.0).start[name]
        pool = config.pools.get(role.pool) if placement.pool else _own_pool(file, role)
        machine = (LOCAL, None, 0.0) if is_local else _machine(config, pool, role.resource.instance_type)
        present = sum(job.role is role for job in own)
        lines.append(PreviewRow(role.queue, name, role.pool, *machine, scaler.caps[name], present, start))
    if observation is None:
        return Preview(None, [], lines, notes)
    waiting = {queue: len(observation.tasks(queue)) for queue in file.queues}
    return Preview(waiting, [queue for queue in file.queues if queue not in observation.queues], lines, notes)


def _own_pool(file: ClearmlFile, role: WorkerGroup) -> PoolConfig:
    try:
        return build_pool(role.pool, pool_settings(file, role), {}, registered=True)
    except BadValue as problem:
        raise InputError(f"Resource {shown(role.resource.name)}: {problem}") from None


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
