"""What a job needs and what a machine has, in whole units so that sums are exact."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from tidemill.common.formatting import describe_bytes

MILLI = 1000
MIB = 1 << 20
GIB = 1 << 30
# The operating system keeps the rest of a type's nominal memory.
USABLE_MEMORY_FRACTION = 0.925
# The sizes that GPUs are sold in, in "GB".
_GPU_SIZES = (2, 3, 4, 6, 8, 10, 11, 12, 16, 20, 24, 32, 40, 48, 64, 72, 80, 94, 96, 141, 180, 192, 288)
_LEAST_OF_GPU_SIZE = 0.925  # a gigabyte is 0.931 GiB


class Resources(NamedTuple):
    """A need or a capacity, per node. Below 1000 milligpus, a need is a share of one device."""

    millicpus: int = 0
    memory_bytes: int = 0
    milligpus: int = 0
    scratch_bytes: int = 0
    gpu_model: str = ""  # upper case; in a need, any of those between commas, and empty for any at all
    gpu_memory_bytes: int = 0  # of each device, as it is sold; in a need, the least; 0 if not known

    def has_gpus_for(self, need: Resources) -> bool:
        """Whether its devices are of a kind that the need accepts, however many there are."""
        return need.gpu_memory_bytes <= self.gpu_memory_bytes and (
            not need.gpu_model or self.gpu_model in need.gpu_model.split(",")
        )

    def holds(self, need: Resources) -> bool:
        return (
            need.millicpus <= self.millicpus
            and need.memory_bytes <= self.memory_bytes
            and need.milligpus <= self.milligpus
            and need.scratch_bytes <= self.scratch_bytes
            and self.has_gpus_for(need)
        )

    def share_of(self, capacity: Resources) -> float:
        """The largest fraction of any one of `capacity`'s resources that this takes."""
        return max(
            self.millicpus / (capacity.millicpus or 1),
            self.memory_bytes / (capacity.memory_bytes or 1),
            self.milligpus / (capacity.milligpus or 1),
            self.scratch_bytes / (capacity.scratch_bytes or 1),
        )

    def describe(self) -> str:
        cpus = "1 cpu" if self.millicpus == MILLI else f"{self.millicpus / MILLI:g} cpus"
        parts = [cpus, f"{describe_bytes(self.memory_bytes)} memory"]
        if self.milligpus:
            noun = "GPUs" if self.milligpus > MILLI else "GPU"
            models = self.gpu_model.replace(",", " or ")
            size = f"of {describe_bytes(self.gpu_memory_bytes)}" if self.gpu_memory_bytes else ""
            parts.append(" ".join(filter(None, [f"{self.milligpus / MILLI:g}", models, noun, size])))
        if self.scratch_bytes:
            parts.append(f"{describe_bytes(self.scratch_bytes)} scratch")
        return ", ".join(parts)


def gpu_memory_as_sold(reported_bytes: int) -> int:
    """People ask for a "24 GB" card, of which the driver and EC2 report only some 22.4 GiB."""
    sold_bytes = next((size * GIB for size in _GPU_SIZES if size * GIB >= reported_bytes), reported_bytes)
    return sold_bytes if reported_bytes >= sold_bytes * _LEAST_OF_GPU_SIZE else reported_bytes


class FreeResources:
    """The free part of one machine, with GPUs counted per device."""

    __slots__ = ("capacity", "gpus", "memory_bytes", "millicpus", "scratch_bytes")

    def __init__(self, capacity: Resources) -> None:
        self.capacity = capacity
        self.millicpus = capacity.millicpus
        self.memory_bytes = capacity.memory_bytes
        self.scratch_bytes = capacity.scratch_bytes
        self.gpus = [MILLI] * (capacity.milligpus // MILLI)  # free milligpus, by device index

    def copy(self) -> FreeResources:
        twin = FreeResources(self.capacity)
        twin.millicpus = self.millicpus
        twin.memory_bytes = self.memory_bytes
        twin.scratch_bytes = self.scratch_bytes
        twin.gpus = self.gpus.copy()
        return twin

    def fits(self, need: Resources) -> bool:
        if (
            need.millicpus > self.millicpus
            or need.memory_bytes > self.memory_bytes
            or need.scratch_bytes > self.scratch_bytes
        ):
            return False
        if not need.milligpus:
            return True
        if not self.capacity.has_gpus_for(need):
            return False
        if need.milligpus < MILLI:
            return max(self.gpus, default=0) >= need.milligpus
        return self.gpus.count(MILLI) * MILLI >= need.milligpus

    def take(self, need: Resources, devices: tuple[int, ...] | None = None) -> tuple[int, ...]:
        """Takes a need that fits, and returns its GPU devices. A share goes to the fullest that holds it."""
        if devices is None:
            devices = self._pick_devices(need.milligpus)
        self._add(need, devices, -1)
        return devices

    def give_back(self, need: Resources, devices: tuple[int, ...]) -> None:
        self._add(need, devices, +1)

    def withhold(self, devices: Iterable[int], sign: int = 1) -> None:
        """Whole devices, whatever is on them. Their free share may then be negative. -1 undoes it."""
        for index in devices:
            self.gpus[index] -= sign * MILLI

    def _pick_devices(self, milligpus: int) -> tuple[int, ...]:
        if not milligpus:
            return ()
        if milligpus < MILLI:
            return (min((free, index) for index, free in enumerate(self.gpus) if free >= milligpus)[1],)
        return tuple(index for index, free in enumerate(self.gpus) if free == MILLI)[: milligpus // MILLI]

    def _add(self, need: Resources, devices: tuple[int, ...], sign: int) -> None:
        self.millicpus += sign * need.millicpus
        self.memory_bytes += sign * need.memory_bytes
        self.scratch_bytes += sign * need.scratch_bytes
        for index in devices:
            self.gpus[index] += sign * min(need.milligpus, MILLI)
