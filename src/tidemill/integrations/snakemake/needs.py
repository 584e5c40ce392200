"""Turns the threads and resources of a Snakemake job into Tidemill's job options."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tidemill.model.errors import InputError
from tidemill.model.resources import MIB

MB = 1_000_000
# Snakemake itself runs in the job, which a rule's own figure does not allow for.
LEAST_MEMORY_BYTES = 512 * MIB
# What Snakemake assumes of every rule that has no input. Few nodes have so much to spare.
GUESSED_DISK_MB = 50_000
OPTION_PREFIX = "tidemill_"
RULE_OPTIONS = ("pool", "queue", "market", "instance_type", "gpu_memory", "environment", "setup", "image")
_GPU_COUNTS = ("gpu", "gpus", "nvidia_gpu")


def job_options(threads: int, resources: Mapping[str, Any], *, states_disk: bool) -> dict[str, object]:
    """`states_disk` is false where the disk is Snakemake's default."""
    options: dict[str, object] = {"cpus": max(threads, 1)}
    if memory_mb := _number(resources, "mem_mb"):
        options["memory"] = f"{max(round(memory_mb * MB), LEAST_MEMORY_BYTES)}B"
    if (disk_mb := _number(resources, "disk_mb")) and (states_disk or disk_mb != GUESSED_DISK_MB):
        options["scratch"] = f"{round(disk_mb * MB)}B"
    if minutes := _number(resources, "runtime"):
        options["timeout"] = minutes * 60
    if gpus := next((resources[name] for name in _GPU_COUNTS if resources.get(name)), None):
        options["gpus"] = f"{model}:{gpus}" if (model := resources.get("gpu_model")) else str(gpus)
    for name, value in resources.items():
        if name.startswith(OPTION_PREFIX):
            if name.removeprefix(OPTION_PREFIX) not in RULE_OPTIONS:
                known = ", ".join(OPTION_PREFIX + each for each in RULE_OPTIONS)
                raise InputError(f"Tidemill has no resource {name}. It has {known}.")
            options[name.removeprefix(OPTION_PREFIX)] = value
    return options


def _number(resources: Mapping[str, Any], name: str) -> float:
    value = resources.get(name) or 0
    if not isinstance(value, int | float):
        raise InputError(f"The resource {name} is {value!r}. Give a number.")
    return value
