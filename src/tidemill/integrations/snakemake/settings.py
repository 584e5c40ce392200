"""What Snakemake knows of the plug-in: its `--tidemill-*` options, and that it moves the files itself."""

# Snakemake reads these annotations as objects, and knows Optional but not `| None`.
# ruff: noqa: UP045

from dataclasses import dataclass, field
from typing import Optional

from snakemake_interface_executor_plugins.settings import CommonSettings, ExecutorSettingsBase

common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=True,
    job_deploy_sources=False,
    pass_envvar_declarations_to_cmd=False,  # they go as secrets
    auto_deploy_default_storage_provider=False,  # the node has the same packages
)
# Set apart, as an older Snakemake has no such argument, and must still run with its other executors.
common_settings.can_transfer_local_files = True


@dataclass
class ExecutorSettings(ExecutorSettingsBase):  # type: ignore[misc]
    pool: Optional[str] = field(default=None, metadata={"help": "Run only on this pool."})
    queue: Optional[str] = field(default=None, metadata={"help": "The queue to wait in."})
    environment: Optional[str] = field(
        default=None,
        metadata={"help": "A file to build the jobs' Python environment from, or none. Default: this one."},
    )
    setup: Optional[str] = field(default=None, metadata={"help": "A shell command, run once per node."})
    image: Optional[str] = field(default=None, metadata={"help": "A container image to run in."})
    shared: Optional[str] = field(
        default=None,
        metadata={"help": "Folders that every node has at the same path as here, separated by ':'."},
    )
    may_differ: Optional[str] = field(
        default=None,
        metadata={"help": "Values that may be different on a node, such as params.date, separated by ','."},
    )
