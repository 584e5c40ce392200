"""The arguments of EC2Cluster, SLURMCluster and LocalCluster that have no counterpart, and what to do."""

from __future__ import annotations

import inspect
import traceback
import warnings
from collections.abc import Iterable, Mapping
from itertools import takewhile
from typing import Any

from tidemill.model.errors import InputError

_OWN_NETWORK = "the scheduler is reached through the controller, always with TLS"
_JOB_LOG = "logs go to `tidemill logs` and cluster.get_logs()"
_SCRATCH = "each node uses its job's scratch folder"
_NO_SCRIPT = "no batch script is written"
_DASK_CONFIG = "Set it in Dask's configuration on the nodes, as in env={'DASK_DISTRIBUTED__...': ...}"
_SETUP = "Give software with setup= or image=, and variables with env="
_NEEDS = "Ask with cpus=, memory=, gpus=, scratch= and pool="


def _each(text: str, *names: str) -> dict[str, str]:
    return dict.fromkeys(names, text)


# The cluster computes the same without these, so they only get a warning.
_WITHOUT_EFFECT = {
    **_each(_OWN_NETWORK, "host", "ip", "interface", "port", "scheduler_port", "protocol", "contact_address"),
    **_each(_JOB_LOG, "silence_logs", "log_directory", "debug"),
    **_each(_SCRATCH, "local_directory", "shared_temp_directory"),
    **_each(_NO_SCRIPT, "shebang", "header_skip", "job_directives_skip"),
    **_each("costs are counted by user and job; see `tidemill cost`", "account", "project"),
    "bootstrap": "Tidemill sets its nodes up itself",
    "scheduler_instance_type": "the scheduler shares the first worker's node",
    "death_timeout": "a worker ends with its job, and the job by abandon_after",
    "worker_dashboard_address": "workers serve no pages; dashboard=True gives the scheduler's",
    "worker_key": "the workers of a node always leave together",
}
_REFUSED = {
    **_each(_NEEDS, "job_cpu", "job_mem", "job_extra", "job_extra_directives"),
    **_each(_SETUP, "job_script_prologue", "env_extra", "python", "worker_command", "docker_args"),
    **_each(
        "Give threads_per_worker=, memory_limit=, resources= or preload= as arguments",
        *("worker_extra_args", "extra"),
    ),
    **_each(
        "Workers have no time limit here, so leave it out", "lifetime", "lifetime_stagger", "lifetime_restart"
    ),
    **_each(
        "Register a plugin instead, with client.register_plugin()",
        *("services", "worker_services", "service_kwargs", "plugins", "scheduler_cls"),
    ),
    **_each(
        _DASK_CONFIG,
        *("blocked_handlers", "idle_timeout", "allowed_failures", "worker_ttl", "memory_target_fraction"),
        *("memory_spill_fraction", "memory_pause_fraction"),
    ),
    **_each("Give its cores, memory and processes as arguments", "config_name", "job_cls"),
    "vpc": "Name a subnet of that VPC with subnet_id=",
    "start": "The cluster starts when it is made, or when it is awaited",
    "worker_class": "Workers always run under a Nanny. For GPUs give gpus=, and processes= as many",
    "nanny": "Workers always run under a Nanny, so leave it out",
    "security": "The cluster always makes TLS keys of its own, so leave it out and use Client(cluster)",
    **_each(
        "The cluster ends with its script. To keep going without it, use `tidemill run --engine dask`",
        *("auto_shutdown", "shutdown_on_close", "shutdown_scheduler"),
    ),
    "Adaptive": "The scaling is decided beside the scheduler. Tune it with idle_timeout and target_duration",
}
# Values that ask for what the cluster does anyway.
_AS_IT_IS: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("auto_shutdown", "shutdown_on_close", "shutdown_scheduler", "nanny", "start"), (True,)),
    "security": (True,),
    "protocol": ("tls", "tls://"),
    "debug": (False,),
    "scheduler_port": (0,),
    "worker_class": ("Nanny", "distributed.Nanny", "dask.distributed.Nanny"),
    "Adaptive": ("Adaptive",),
}
# What scripts read or call on those classes.
MISSING_ATTRIBUTES = {
    **_each(
        "It runs on a node. Use Client(cluster), cluster.scheduler_info or client.run_on_scheduler()",
        "scheduler",
        "scheduler_spec",
    ),
    **_each(
        "Nodes are all alike. Use scale(), and read cluster.plan or cluster.workers",
        *("worker_spec", "new_spec", "new_worker_spec", "start_worker"),
    ),
    **_each(
        "No script is written. See the job with `tidemill show`, or cluster.job.info()",
        *("job_script", "job_header", "get_cloud_init", "render_cloud_init"),
    ),
    "scale_down": "Use scale(n) or adapt(), which choose the idlest nodes and move their results",
    "job_name": "Use cluster.name",
    "get_tags": "Tags are the pool's. Add some with instance_tags=",
    "from_name": "A cluster serves only the script that made it. Make a new one",
}


def without_peer_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Warns of those that have no effect, and raises InputError for those that would change the result."""
    rest, refusals = {}, []
    for name, value in arguments.items():
        if name not in _WITHOUT_EFFECT and name not in _REFUSED:
            rest[name] = value
        elif value in (None, "", [], {}, ()) or getattr(value, "__name__", value) in _AS_IT_IS.get(name, ()):
            continue
        elif name in _WITHOUT_EFFECT:
            warn(f"`{name}` has no effect: {_WITHOUT_EFFECT[name]}.")
        else:
            refusals.append(f"TidemillCluster cannot take `{name}`. {_REFUSED[name]}.")
    if refusals:
        raise InputError("\n".join(refusals))
    return rest


def refuse_unknown(names: Iterable[str], place: str) -> None:
    for name in names:
        raise InputError(f"TidemillCluster cannot take `{name}` in {place}. Leave it out. {_DASK_CONFIG}.")


def warn(text: str) -> None:
    """At the script's own line."""
    frames = traceback.walk_stack(inspect.currentframe())
    own = list(takewhile(lambda entry: entry[0].f_globals.get("__package__") == __package__, frames))
    warnings.warn(f"TidemillCluster: {text}", stacklevel=len(own) + 1)
