"""What a client must know of the pools before it resolves a job's environment."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class PoolEnvironment:
    pool: str
    environment: str  # its default: "auto" or "none"
    is_local: bool
    platforms: list[str]  # that its nodes may have, such as "linux-x86_64"


@dataclass
class PoolEnvironments:
    pools: list[PoolEnvironment]
    uv_platform: str  # the controller has uv for this one; the client sends it for any other
