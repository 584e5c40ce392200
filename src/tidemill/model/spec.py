"""What a user asked for: a job's options, checked and in base units."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tidemill.common.agent_options import AgentOptions
from tidemill.common.options import option
from tidemill.model.inputs import InputSummary
from tidemill.model.offers import MARKETS
from tidemill.model.resources import GIB, MILLI, Resources

DEFAULT_QUEUE = "default"
MAX_ARRAY_SIZE = 250_000
MAX_RETRIES = 1000
MAX_PRIORITY = 1_000_000_000


@dataclass(frozen=True, slots=True, init=False, repr=False, eq=False)
class _Command:
    """A base of its own, so that these come first among the fields."""

    command: tuple[str, ...]  # with `shell`, one line for `sh -c`; empty for a hold
    shell: bool = False


@dataclass(frozen=True, slots=True)
class JobSpec(AgentOptions, _Command):
    """Shared by all members of an array. Holds no secret value."""

    name: str = option("queueing", "name", "A name to refer to the job by.", "")
    queue: str = option("queueing", "name", "The queue to wait in.", DEFAULT_QUEUE)
    priority: int = option("queueing", "whole", "Higher goes first.", 0, (-MAX_PRIORITY, MAX_PRIORITY))
    pool: str = option("queueing", "name", "Run only on this pool.", "")
    market: str = option(
        "queueing",
        "choice",
        "How its machines are bought, within what the pool allows.",
        "",
        MARKETS,
        metavar="MARKET",
    )
    instance_type: str = option("queueing", "instance type", "Run only on this type.", "")
    exclusive: bool = option("queueing", "switch", "Share no cloud machine with another job.", False)
    queue_timeout_s: float | None = option("queueing", "duration", "The longest that the job may wait.", None)
    deadline: str = option(  # as model/deadlines.py reads it
        "queueing", "deadline", "When the job must have ended. Until then it may wait for cheap spot.", ""
    )
    duration_s: float | None = option("queueing", "duration", "About how long the job runs.", None)
    after: tuple[str, ...] = option(  # names or ids as typed; ids once accepted
        "queueing",
        "jobs",
        "Jobs that must succeed first. Their outputs are laid over the working copy.",
        (),
        not_in=("project",),
    )
    retries: int = option("attempts", "whole", "Reruns after the job's own failures.", 0, (0, MAX_RETRIES))
    preemptible: bool = option(
        "attempts", "switch", "It is resumable, and gives way to a job of higher priority.", False
    )
    array: int = option(
        "arrays", "whole", "Run this many members.", 0, (1, MAX_ARRAY_SIZE), not_in=("project",)
    )
    max_parallel: int = option(
        "arrays", "whole", "The most members at a time; 0 is no limit.", 0, (0, MAX_ARRAY_SIZE)
    )
    output_to: str = option(
        "files", "output prefix", "Put the outputs in a bucket. {job} in it is the job's id.", ""
    )
    in_place: bool = option(
        "files", "switch", "Run in the workdir itself, not in a copy.", False, not_in=("api",)
    )
    inputs: tuple[str, ...] = option(
        "files",
        "inputs",
        "Data to put at PATH in the working copy, read-only: from s3://, https:// or a local path.",
        (),
        names=("input", "inputs"),
    )
    env: Mapping[str, str] = option(
        "variables",
        "variables",
        "Variables: a mapping, or a list of NAME=VALUE, or of NAME for the submitter's value.",
        {},
        flag_help="A variable for the job. With no value, it has yours.",
    )
    secrets: tuple[str, ...] = option(
        "variables",
        "variable names",
        "Variables to take from the submitter, and never show.",
        (),
        names=("secret", "secrets"),
    )
    environment: str = option(  # empty for the pool's default
        "software",
        "path",
        "What to build the job's Python environment from: auto, none or a file.",
        "",
        metavar="auto|none|FILE",
    )

    # The client makes these from its own options, and from what it finds.
    need: Resources = Resources(MILLI, GIB)  # noqa: RUF009
    cpus_stated: bool = False  # by the user, so that libraries are held to that many threads
    nodes: int = 1
    max_nodes: int = 0  # the MAX of an elastic engine job; else 0
    after_any: tuple[str, ...] = ()
    parallel_group: str = ""  # a user's jobs with the same one, and the same max_parallel, share that limit
    columns: tuple[str, ...] = ()  # the header of an --each table
    workdir: str = ""  # the submitter's folder, where an in-place job runs
    local_path: str = ""  # the submitter's PATH, for local pools
    # The dotenv files of all the entries that it came with, for a later snapshot. None if there are too many.
    secret_files: tuple[str, ...] | None = ()
    environment_plan: str = ""  # JSON: how to build it, as the client read that from the project
    archs: tuple[str, ...] = ()  # of the machines that it can be built on; empty for any
    git_commit: str = ""
    git_dirty: bool | None = None  # whether the workdir differed from that commit; None if not known
    options: str = field(default="", compare=False)  # JSON: those that were given, by name
    input_summary: InputSummary | None = None  # the controller's

    @property
    def dependencies(self) -> tuple[str, ...]:
        return (*self.after, *self.after_any)


@dataclass(frozen=True, slots=True)
class JobRequest:
    """One entry of a submission."""

    spec: JobSpec
    rows: tuple[tuple[str, ...], ...] = ()  # with `spec.columns`, one for each member
    secret_values: Mapping[str, str] = field(default_factory=dict, repr=False)
    local_inputs: Mapping[str, str] = field(default_factory=dict)  # the manifest of each local source
    unsent_input_bytes: int = 0  # for a dry run, the size of a member's local inputs


@dataclass(frozen=True, slots=True)
class Caller:
    user: str
    remote: bool = False  # came with a token, not through the home's own socket
    admin: bool = True  # may control other people's jobs
