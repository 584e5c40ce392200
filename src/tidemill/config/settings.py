"""A checked configuration, in base units. What was not set is None, or an empty collection."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tidemill.model.capabilities import CLOUD, Capabilities, Pacing, Rate
from tidemill.model.offers import ON_DEMAND
from tidemill.model.policy import Budget, Policy, PoolPolicy
from tidemill.model.resources import GIB

LOCAL = "local"
EC2 = "ec2"
PROVIDERS = (LOCAL, EC2)
CAPABILITIES = {
    LOCAL: Capabilities(has_fixed_size=True, ranks_share_nodes=True, is_controller_host=True),
    EC2: replace(
        CLOUD,
        pacing=Pacing(
            # Just inside EC2's buckets for RunInstances.
            launch_calls=Rate(4, 1.5),
            launched_machines=Rate(1000, 2.0),
            start_calls=Rate(4, 1.5),
            # Far below EC2's limit, so that nodes that fall idle together share a call.
            stop_calls=Rate(3, 0.1),
            terminate_calls=Rate(3, 0.1),
        ),
    ),
}


@dataclass(frozen=True)
class Credentials:
    """Explicit AWS keys, for a pool that was registered from another tool's file."""

    access_key_id: str = field(repr=False)
    secret_access_key: str = field(repr=False)
    session_token: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Site:
    """What one listing covers: this machine, or one region of one account."""

    key: str
    provider: str
    region: str | None = None
    profile: str | None = None
    credentials: Credentials | None = field(default=None, repr=False, hash=False)

    @property
    def capabilities(self) -> Capabilities:
        return CAPABILITIES[self.provider]

    def to_json(self) -> dict[str, Any]:
        """Holds the explicit keys, which `down` needs after their pool has gone. Store it; never show it."""
        return asdict(self)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Site:
        keys = Credentials(**data["credentials"]) if data.get("credentials") else None
        return cls(data["key"], data["provider"], data.get("region"), data.get("profile"), keys)


@dataclass(frozen=True)
class Disk:
    """The root volume. It is never made smaller than the image."""

    size_bytes: int = 100 * GIB
    type: str = "gp3"
    iops: int | None = None
    throughput: int | None = None  # MiB/s

    @property
    def size_gib(self) -> int:
        return -(-self.size_bytes // GIB)


@dataclass(frozen=True)
class PoolConfig:
    name: str
    provider: str
    base: str | None = None  # the pool whose settings and max_nodes a registered pool shares
    registered: bool = False  # not from config.yaml, and in no queue

    min_nodes: int = 0
    max_nodes: int = 20
    idle_timeout_s: float = 300.0
    keep_stopped_s: float = 3600.0
    boot_timeout_s: float = 600.0
    lease_s: float = 900.0
    lost_after_s: float = 1800.0
    hold_results_s: float = 12 * 3600.0
    setup: str | None = None  # a shell script, run once on each node before its first job
    setup_timeout_s: float = 1800.0
    environment: str = "none"  # or "auto": what --environment is for jobs that give neither it nor an image

    # Local pools. The sizes are per node; None means this machine's.
    cpus: float | None = None
    memory_bytes: int | None = None
    gpus: int | None = None
    gpu_model: str | None = None  # upper case
    scratch_bytes: int | None = None
    allow_remote: bool = False

    # EC2 pools.
    region: str | None = None  # None only with a profile or environment that names one
    profile: str | None = None
    credentials: Credentials | None = field(default=None, repr=False)
    instance_types: tuple[str, ...] = ()  # names and shell-style patterns
    arch: str | None = None  # "x86_64" or "arm64"; None for any
    market: str = ON_DEMAND
    max_price: float | None = None  # dollars per node-hour
    image: str | None = None  # an id, or a name pattern
    image_owner: str | None = None
    ssh_user: str = "ubuntu"
    ssh_cidrs: tuple[str, ...] = ()  # each with its prefix length; empty for the controller's own address
    zones: tuple[str, ...] = ()
    subnets: tuple[str, ...] = ()
    security_groups: tuple[str, ...] = ()
    public_ip: bool = True
    key_name: str | None = None
    iam_profile: str | None = None  # a name or an ARN
    placement_group: str | None = None
    disk: Disk | None = None
    instance_store: bool = False
    efs: str | bool = False  # a file system's id, or True for one that is made on request
    tags: Mapping[str, str] = field(default_factory=dict)
    monitoring: bool = False
    user_data: str | None = field(default=None, repr=False)
    launch_overrides: Mapping[str, Any] = field(default_factory=dict)

    @property
    def capabilities(self) -> Capabilities:
        return CAPABILITIES[self.provider]

    @cached_property
    def site(self) -> Site:
        if self.provider == LOCAL:
            return Site(LOCAL, LOCAL)
        # Explicit keys may be for any account, so their pool is listed on its own.
        account = f"pool={self.name}" if self.credentials else self.profile
        key = ":".join(filter(None, [EC2, self.region, account]))
        return Site(key, EC2, self.region, self.profile, self.credentials)

    @cached_property
    def config_hash(self) -> str:
        """Changes when a machine that exists no longer suits the pool, and not for limits or prices."""
        # Defaults are left out, so that a new setting does not retire every machine at an upgrade.
        plain = PoolConfig(self.name, self.provider)
        baked = {key: getattr(self, key) for key in _BAKED if getattr(self, key) != getattr(plain, key)}
        if self.security_groups:
            baked["security_groups"] = sorted(self.security_groups)
        text = json.dumps([self.provider, baked], sort_keys=True, default=asdict)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def policy(self) -> PoolPolicy:
        return PoolPolicy(
            name=self.name,
            site=self.site.key,
            capabilities=self.capabilities,
            config_hash=self.config_hash,
            base=self.base or "",
            market=self.market,
            min_nodes=self.min_nodes,
            max_nodes=self.max_nodes,
            idle_timeout_s=self.idle_timeout_s,
            keep_stopped_s=self.keep_stopped_s if self.capabilities.can_stop else 0.0,
            boot_timeout_s=self.boot_timeout_s,
            setup_timeout_s=self.setup_timeout_s,
            lost_after_s=self.lost_after_s,
            lease_s=self.lease_s,
            hold_results_s=self.hold_results_s,
            allow_remote=self.allow_remote,
            shares_files=bool(self.efs),
        )


_BAKED = (
    *("setup", "cpus", "memory_bytes", "gpus", "gpu_model", "scratch_bytes"),
    *("region", "profile", "image", "image_owner", "ssh_user", "subnets", "security_groups", "public_ip"),
    *("key_name", "iam_profile", "placement_group", "disk", "instance_store", "efs", "tags", "monitoring"),
    *("user_data", "launch_overrides", "lease_s", "hold_results_s"),
)


@dataclass(frozen=True)
class Config:
    pools: dict[str, PoolConfig]
    queues: dict[str, tuple[str, ...]]  # always has the default queue
    budget: Budget = field(default_factory=Budget)
    prices: Path | None = None
    webhook: str | None = field(default=None, repr=False)  # its path is often a secret
    retention_s: float = 30 * 86400.0
    max_log_bytes: int = 10 * GIB  # of one attempt on one node
    max_output_bytes: int = 100 * GIB

    def policy(self) -> Policy:
        return Policy({name: pool.policy() for name, pool in self.pools.items()}, self.queues, self.budget)
