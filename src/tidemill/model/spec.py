"""What a user asked for: a job's options, checked and in base units."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tidemill.model.policy import DEFAULT_QUEUE
from tidemill.model.resources import GIB, MILLI, Resources

ENGINES = ("ray", "dask")


@dataclass(frozen=True, slots=True)
class JobSpec:
    """Shared by all members of an array. Holds no secret value."""

    command: tuple[str, ...]  # with `shell`, one line for `sh -c`; empty for a hold
    shell: bool = False
    need: Resources = Resources(MILLI, GIB)  # noqa: RUF009
    name: str = ""
    queue: str = DEFAULT_QUEUE
    priority: int = 0
    pool: str = ""
    market: str = ""
    instance_type: str = ""
    retries: int = 0
    timeout_s: float | None = None
    queue_timeout_s: float | None = None
    grace_s: float = 10.0
    checkpoint_every_s: float = 300.0
    after: tuple[str, ...] = ()  # names or ids as typed; ids once accepted
    after_any: tuple[str, ...] = ()
    array: int = 0  # how many members; 0 for a plain job
    columns: tuple[str, ...] = ()  # the header of an --each table
    max_parallel: int = 0  # 0 for no limit
    nodes: int = 1
    max_nodes: int = 0  # the MAX of an elastic engine job; else 0
    engine: str = ""
    snapshot: str = ""  # digest of the workdir's manifest; empty for none
    workdir: str = ""  # the submitter's folder, where an in-place job runs
    in_place: bool = False
    outputs: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    secrets: tuple[str, ...] = ()  # names
    local_path: str = ""  # the submitter's PATH, for local pools
    checkpoints: tuple[str, ...] = ()  # files and folders of the working copy, by relative path
    environment: str = ""  # "auto", "none" or a file's path in the workdir; empty for the pool's default
    environment_plan: str = ""  # JSON: how to build it, as the client read that from the project
    archs: tuple[str, ...] = ()  # of the machines that it can be built on; empty for any
    setup: str = ""
    setup_key: str = ""  # digest of the key files' contents
    image: str = ""
    exclusive: bool = False  # has its cloud machines to itself, and all their resources
    # A hold keeps machines under this name. It runs no command: its ranks serve sessions, and each ends on
    # its own. Its cloud machines are exclusive, stop when it ends, and come back for the next of that name.
    hold: str = ""
    idle_expiry_s: float | None = None  # a rank that no session has used for this long ends, as "expired"
    cpus_stated: bool = False  # by the user, so that libraries are held to that many threads
    umask: int | None = None  # the submitter's
    git_commit: str = ""
    git_dirty: bool | None = None  # whether the workdir differed from that commit; None if not known
    options: str = field(default="", compare=False)  # JSON: those that were given, by name


@dataclass(frozen=True, slots=True)
class JobRequest:
    """One entry of a submission."""

    spec: JobSpec
    rows: tuple[tuple[str, ...], ...] = ()  # with `spec.columns`, one for each member
    secret_values: Mapping[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True, slots=True)
class Caller:
    user: str
    remote: bool = False  # came with a token, not through the home's own socket
    admin: bool = True  # may control other people's jobs
