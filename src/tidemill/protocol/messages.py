"""The messages between a controller and an agent. Standard library only, for Python 3.9."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any, Union

from tidemill.common.agent_options import AgentOptions
from tidemill.common.attempt_key import AttemptKey
from tidemill.common.progress import Progress
from tidemill.protocol.forecasts import SpendForecast
from tidemill.protocol.inputs import PinnedInput

PROTOCOL_VERSION = 2


@dataclass(frozen=True)
class Overlay:
    """Another job's outputs, to lay over the working copy."""

    manifest: str
    prefix: str = ""  # a relative folder, such as "sweep.3"


@dataclass(frozen=True, init=False, repr=False, eq=False)
class _Command:
    """A base of its own, so that these come first among the fields."""

    key: AttemptKey
    argv: list[str]  # empty for a hold, which runs nothing and serves sessions until it is stopped
    env: dict[str, str] = field(default_factory=dict)  # the user's, and all that the controller knows


@dataclass(frozen=True)
class Start(AgentOptions, _Command):
    """Runs one rank. Repeating it for a key that the agent knows does nothing."""

    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    path: str = ""  # the submitter's PATH, on a local pool
    millicpus: int = 1000
    memory_bytes: int = 0
    scratch_bytes: int = 0
    gpu_devices: list[int] = field(default_factory=list)  # indices among the node's GPUs
    overlays: list[Overlay] = field(default_factory=list)
    in_place: str = ""  # run in this folder, with no copy and no outputs
    checkpoint: str = ""  # the manifest of the last complete copy
    # On the controller's own machine: the folder from which it reads its snapshot, overlays and checkpoint.
    home_blobs: str = ""
    user: str = ""  # whose budget it runs on
    environment: str = ""  # JSON: how to build its Python environment; empty for none
    tools: list[str] = field(default_factory=list)  # manifests of the programs that build it
    # The submitter's own variables, on the machine they submitted from. `env` and `secrets` override them.
    inherited: dict[str, str] = field(default_factory=dict, repr=False)
    registry_login: str = field(default="", repr=False)  # for the image: "user:password", in base64
    registry_problem: str = ""  # why there is none
    inputs: dict[str, PinnedInput] = field(default_factory=dict)  # by their paths in the working copy
    earlier_outputs: str = ""  # a resumable job's own, to put back and to count as outputs again
    lacks_outputs: bool = False  # the attempt that saved its checkpoint was lost, with its other files
    timeout_used_s: float = 0.0  # by the commands of the attempts that this one goes on from
    master_port: int = 0  # that it will listen on, where others on the host might have it

    def but(self, **changes: Any) -> Start:
        """As `dataclasses.replace`, which is slow with so many fields."""
        changed = object.__new__(Start)
        vars(changed).update(vars(self), **changes)
        return changed

    def manifests(self) -> list[str]:
        """All that must be on the node before it starts."""
        layers = [
            self.snapshot,
            self.checkpoint,
            self.earlier_outputs,
            *(overlay.manifest for overlay in self.overlays),
        ]
        return [name for name in (*(() if self.home_blobs else layers), *self.tools) if name]


START_FIELDS = tuple(each.name for each in fields(Start))


@dataclass(frozen=True)
class Stop:
    """Ends a rank's whole process tree. For a key that it never saw, the agent answers Ended, as stopped."""

    key: AttemptKey
    to_resume: bool = False  # so none of its files is given up, however long they wait for room in the home
    is_given_up: bool = False  # its job may be running again already, so it gets no grace


@dataclass(frozen=True)
class NewTimeout:
    """In place of its Start's, which it may come ahead of. It counts from the same moment."""

    key: AttemptKey
    timeout_s: float | None


@dataclass(frozen=True)
class NewLimits:
    """In place of those that the connection was configured with."""

    max_log_bytes: int
    max_output_bytes: int


@dataclass(frozen=True)
class Release:
    """The controller has committed this rank's end: the agent may delete all that it kept of it."""

    key: AttemptKey
    keeps: bool = False  # but for its folder, which stays until its time is over, or until another Release


@dataclass(frozen=True)
class KeepEnded:
    """The folder of a failed attempt is no longer kept."""

    key: AttemptKey


@dataclass(frozen=True)
class Funding:
    """When attempts must end as unfunded, in seconds from receipt. Replaces the last; None is never."""

    fleet_for_s: float | None = None
    users_for_s: dict[str, float] = field(default_factory=dict)
    forecast: SpendForecast | None = None


@dataclass(frozen=True)
class CheckGpus:
    """Answered by a GpuReport with this number."""

    number: int
    looks: bool = True  # False repeats the last report, which shows only that the host answers


Order = Union[Stop, Release, Funding, CheckGpus, NewTimeout, NewLimits]  # what needs no files sent first


@dataclass(frozen=True)
class BusyGpu:
    index: int  # among the node's GPUs
    name: str  # as its host knows it
    detail: str


@dataclass(frozen=True)
class GpuReport:
    """All of the node's GPUs that somebody else is using. Replaces the last."""

    busy: list[BusyGpu]
    number: int = 0


@dataclass(frozen=True)
class Hello:
    protocol_version: int
    memory_bytes: int  # all that the machine has
    gpus: int
    known: list[AttemptKey]  # every attempt not yet released, running or ended
    platform: str = ""  # such as linux-x86_64
    problem: str = ""  # why it should get no new attempts
    # For the bill. How long ago each of `known` ended, if it has, and the machine's last few power-offs.
    ended_ages_s: list[float | None] = field(default_factory=list)
    power_off_ages_s: list[float] = field(default_factory=list)
    start_fields: tuple[str, ...] = ()  # it would skip any other, and run the job without that option
    warning: str = ""  # of a risk that its attempts run, with the cure
    lost_after_s: float | None = None  # the connection's, which it will keep to
    stamp_s: float | None = None  # by its own clock, on a shared host; to be sent back in a Renew
    kept: list[AttemptKey] = field(default_factory=list)  # the failed attempts whose folders it keeps


@dataclass(frozen=True)
class Ended:
    """All of the rank's processes are dead. Repeated on each connection until it is released."""

    key: AttemptKey
    outcome: str  # a value of Outcome
    exit_code: int | None
    age_s: float  # how long ago it ended; a duration, since clocks differ
    detail: str = ""  # the cause, in plain words
    outputs: str = ""  # a manifest's digest
    checkpoint: str = ""  # the manifest of a last copy, taken at a failure or an interruption
    checkpoint_problem: str = ""  # why the state in which it ended was not saved
    result_problem: str = ""  # why what it left cannot be relied on, whatever its outcome
    command_s: float = 0.0  # how long a resumable job's command ran before it was told to end
    usage: str = ""  # JSON of its Totals; empty if its command never ran, or its agent was killed
    kept_s: float = 0.0  # how long after its end its folder is kept, or was


@dataclass(frozen=True)
class Checkpointed:
    key: AttemptKey
    manifest: str


@dataclass(frozen=True)
class Transferring:
    """Repeated while an attempt's files move to or from its node."""

    key: AttemptKey
    progress: Progress
    is_over: bool = False


@dataclass(frozen=True)
class ScaleWanted:
    """An engine's runner wants this many ranks in all."""

    key: AttemptKey
    ranks: int


@dataclass(frozen=True)
class SpotNotice:
    detail: str = ""
