"""What is asked of a provider, and what it answers."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

from tidemill.model.offers import Offer
from tidemill.model.reasons import Reason, Why


class MachineState(str, Enum):
    PENDING = "pending"
    RUNNING = "running"
    STOPPING = "stopping"
    STOPPED = "stopped"
    SHUTTING_DOWN = "shutting-down"
    TERMINATED = "terminated"


UP = (MachineState.PENDING, MachineState.RUNNING)
ENDING = (MachineState.SHUTTING_DOWN, MachineState.TERMINATED)


@dataclass(frozen=True, slots=True)
class Machine:
    """A machine as its provider lists it."""

    instance_id: str
    state: MachineState
    launch_id: str = ""  # from its tags
    address: str = ""  # where the controller reaches it; empty until known
    private_address: str = ""  # where other nodes reach it
    instance_type: str = ""
    reason: str = ""  # the provider's words for why it left `running`
    reclaimed: bool = False  # a spot interruption
    changed_at: float | None = None  # when it left `running`, where the provider says
    started_at: float | None = None  # its latest launch or start


def off_times(machines: Iterable[Machine], now: float) -> dict[str, float]:
    """By instance id, where it is certain: until when these machines ran, if they are all terminated now."""
    return {
        machine.instance_id: machine.changed_at or now
        for machine in machines
        # One that was terminated may have stopped long before.
        if machine.state in UP or (machine.changed_at and (machine.reclaimed or machine.state not in ENDING))
    }


@dataclass(frozen=True, slots=True)
class LaunchOrder:
    launch_id: str
    token: str  # the ClientToken: unique, and at most 64 ASCII characters
    launch_secret: str  # readable only on its machines, which show it at first contact
    pool: str
    offer: Offer
    min_count: int
    count: int
    owner: str  # the user whose job it is for


class Fault(str, Enum):
    """Why a provider's call failed; each kind has its own reaction."""

    SOLD_OUT = "sold-out"  # this type, zone and market, for minutes
    UNSUPPORTED = "unsupported"  # this type in this zone, for good
    SUBNET_FULL = "subnet-full"
    QUOTA = "quota"
    THROTTLED = "throttled"  # nothing was done; ask again, more slowly
    UNKNOWN = "unknown"  # it may have been done: repeat the very same request
    DENIED = "denied"  # credentials or permissions
    INVALID = "invalid"  # the configuration is wrong
    SPENT_TOKEN = "spent-token"  # this token's machines were launched, and have since been terminated
    CALLED_OFF = "called-off"  # the launch was never sent, as it is not wanted or its pool has changed
    SITE_REMOVED = "site-removed"  # no call was made, as the config has no such account or region


@dataclass(frozen=True, slots=True)
class Failure:
    fault: Fault
    message: str  # the cause and the cure, for people
    quota_vcpus: int | None = None  # the limit, where a quota error states it

    @property
    def reason(self) -> Reason:
        return Why.PROVIDER_FAILED(fault=self.fault.value, message=self.message)
