"""Price lists: the user's own file, and the table that ships with Tidemill."""

from __future__ import annotations

from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

from tidemill.inputs.tables import Column, parse_table
from tidemill.inputs.text import read_text
from tidemill.model.errors import InputError
from tidemill.model.resources import GIB, gpu_memory_as_sold
from tidemill.providers.ec2.catalog.instance_types import ARM64, X86_64, InstanceType, gpu_model_name

BUILT_IN_SOURCE = "the built-in price table (us-east-1, 2026-07-20)"
GB = 10**9
# Far above any machine, and far below what would overflow a plan's sums.
MAX_GPUS = 1024
MAX_FIGURE = 10**7

_ARCHES = {X86_64: X86_64, "amd64": X86_64, "x86-64": X86_64, ARM64: ARM64, "aarch64": ARM64}
_COLUMNS = (
    Column("instance_type"),
    Column("arch", required=False),
    Column("cpus", numeric=True, aliases=("vcpus",), minimum=0, maximum=MAX_FIGURE),
    Column("memory_gib", numeric=True, minimum=0, maximum=MAX_FIGURE),
    Column("gpus", numeric=True, required=False, minimum=0, maximum=MAX_GPUS, whole=True),
    Column("gpu_model", required=False),
    Column("gpu_memory_gib", numeric=True, required=False, minimum=0, maximum=MAX_FIGURE),
    Column("on_demand_usd", numeric=True, required=False, minimum=0, maximum=MAX_FIGURE),
    Column("spot_usd", numeric=True, required=False, minimum=0, maximum=MAX_FIGURE),
    Column("instance_store_gb", numeric=True, required=False, minimum=0, maximum=MAX_FIGURE),
)


def read_prices(path: Path) -> list[InstanceType]:
    """A blank or zero price means that the type is not sold in that market."""
    table = parse_table(read_text(path), path, _COLUMNS)
    built_in = {kind.name: kind for kind in built_in_prices()}
    found: dict[str, InstanceType] = {}
    for index, row in enumerate(table.rows):
        try:
            kind = _read_row(row, built_in)
        except ValueError as error:
            raise table.error(index, str(error)) from None
        if found.setdefault(kind.name, kind) != kind:
            raise table.error(index, f"{kind.name} is listed twice, with other figures. Keep one row.")
    if not any(kind.on_demand_usd or kind.spot_usd for kind in found.values()):
        raise InputError(f"{path} holds no price. Give each instance type an on_demand_usd or a spot_usd.")
    return list(found.values())


def _read_row(row: tuple[Any, ...], built_in: dict[str, InstanceType]) -> InstanceType:
    name, arch, cpus, memory_gib, gpus, gpu_model, gpu_memory_gib, on_demand_usd, spot_usd, store_gb = row
    if not (name and cpus and memory_gib):
        raise ValueError("every row needs an instance_type, and cpus and memory_gib above 0.")
    name = name.strip().lower()
    listed = built_in.get(name) or InstanceType(name, X86_64, 0, 0)
    arch = (arch or listed.arch).strip().lower()
    if arch not in _ARCHES:
        raise ValueError(f"arch is {arch!r}. Write x86_64 or arm64.")
    gpu_model = gpu_model_name(gpu_model or listed.gpu_model) if gpus else ""
    return InstanceType(
        name=name,
        arch=_ARCHES[arch],
        vcpus=cpus,
        memory_bytes=round(memory_gib * GIB),
        gpus=int(gpus or 0),
        gpu_model=gpu_model,
        gpu_memory_bytes=gpu_memory_as_sold(round((gpu_memory_gib or 0) * GIB))
        or (listed.gpu_memory_bytes if gpu_model == listed.gpu_model else 0),
        store_bytes=listed.store_bytes if store_gb is None else round(store_gb * GB),
        on_demand_usd=on_demand_usd or None,
        spot_usd=spot_usd or None,
    )


@cache
def built_in_prices() -> tuple[InstanceType, ...]:
    text = (resources.files(__package__) / "built_in_prices.txt").read_text(encoding="utf-8")
    lines = (line.split() for line in text.splitlines() if not line.startswith("#"))
    return tuple(
        _built_in_size(family, arch, gpu, size) for family, arch, gpu, *sizes in lines for size in sizes
    )


def _built_in_size(family: str, arch: str, gpu: str, cell: str) -> InstanceType:
    gpu_model, _, gpu_memory_gib = gpu.partition(":")
    size, vcpus, memory_gib, gpus, store_gb, on_demand_usd, spot_usd = cell.split(":")
    return InstanceType(
        name=f"{family}.{size}",
        arch=arch,
        vcpus=int(vcpus),
        memory_bytes=round(float(memory_gib) * GIB),
        gpus=int(gpus or 0),
        gpu_model=gpu_model if gpus else "",
        gpu_memory_bytes=int(gpu_memory_gib) * GIB if gpus else 0,
        store_bytes=int(store_gb or 0) * GB,
        on_demand_usd=float(on_demand_usd),
        spot_usd=float(spot_usd) if spot_usd else None,
    )
