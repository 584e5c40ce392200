"""What Tidemill needs of a place that has machines.

Calls block, are safe from several threads, are safe to repeat, never retry for long, and raise ProviderError.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from tidemill.model.errors import TidemillError
from tidemill.model.machines import Failure, Fault, LaunchOrder, Machine
from tidemill.model.offers import Offer

if TYPE_CHECKING:
    from tidemill.config.settings import Config, PoolConfig


class ProviderError(TidemillError):
    def __init__(self, fault: Fault, message: str, quota_vcpus: int | None = None) -> None:
        super().__init__(message)
        self.failure = Failure(fault, message, quota_vcpus)


@dataclass(frozen=True)
class Owner:
    """The home that a provider acts for."""

    home_id: str
    directory: Path  # a provider keeps its keys and caches below this, in a folder named after its kind


@dataclass(frozen=True)
class Access:
    """How to reach a machine's agent."""

    local_directory: Path | None = None  # set for a local node; the rest is for SSH
    ssh_user: str = ""
    ssh_key: Path | None = None
    ssh_port: int = 22


@dataclass(frozen=True)
class Console:
    text: str = ""
    host_keys: list[str] = field(default_factory=list)  # OpenSSH public keys, where the text has them


class Provider(Protocol):
    """One site: this machine, or one region of one account. It only ever touches its owner's machines."""

    def offers(self, config: Config, pool: PoolConfig) -> list[Offer]:
        """All that the pool may rent, in each of its markets and places, within its max_price."""

    def prepare(self, pool: PoolConfig, order: LaunchOrder) -> dict[str, Any]:
        """Makes what a launch depends on, and returns its exact parameters as JSON. Rents nothing."""

    def launch(self, parameters: dict[str, Any]) -> list[Machine]:
        """One call. The same parameters never launch twice."""

    def machines(self, expected_ids: Sequence[str] = ()) -> list[Machine]:
        """Those with the owner's tag, and those of `expected_ids` that have lost it. All or none."""

    def stop(self, instance_ids: Sequence[str]) -> None:
        """One unknown or unsuitable id does not keep the others from stopping."""

    def start(self, instance_ids: Sequence[str]) -> None: ...

    def terminate(self, instance_ids: Sequence[str]) -> None:
        """One unknown id does not keep the others from ending."""

    def set_name(self, instance_id: str, name: str) -> None:
        """The name that people see in the provider's own lists. Nothing depends on it."""

    def console(self, instance_id: str) -> Console: ...

    def access(self, pool: PoolConfig, instance_id: str) -> Access:
        """Makes no remote call."""

    def refresh_access(self, pools: Sequence[PoolConfig]) -> None:
        """Looks up the controller's address again, and lets it, and no former one, reach these pools."""

    def clean_up(self) -> list[str]:
        """With all machines gone, removes the rest of what was made for the owner. Returns what is left."""


@runtime_checkable
class RegistryProvider(Protocol):
    """A provider whose account also has container registries."""

    def registry_login(self, image: str) -> str:
        """The user and password, as Docker's config.json holds them. Empty for anyone else's registry."""
