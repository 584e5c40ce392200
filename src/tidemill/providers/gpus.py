"""What nvidia-smi says of a GPU, in the terms that jobs ask by."""

from __future__ import annotations

import re
from typing import NamedTuple

from tidemill.model.resources import MIB, gpu_memory_as_sold

_BRAND_WORDS = ("NVIDIA", "TESLA", "GEFORCE", "QUADRO", "GRID")


def gpu_model(name: str) -> str:
    """ "A10G" for "NVIDIA A10G", "A100" for "NVIDIA A100-SXM4-40GB", "RTX4090" for "GeForce RTX 4090"."""
    words = [word for word in re.split(r"[\s-]+", name.strip().upper()) if word not in _BRAND_WORDS]
    numbered = next((index for index, word in enumerate(words) if re.search(r"\d", word)), len(words))
    return "".join(words[: numbered + 1])


class Gpu(NamedTuple):
    model: str
    memory_bytes: int  # as it is sold; 0 if the driver does not say


def read_gpu(line: str) -> Gpu:
    """From `--query-gpu=name,memory.total --format=csv,noheader,nounits`."""
    name, _, memory_mib = line.partition(", ")
    # A device that shares the machine's memory reports "[N/A]".
    return Gpu(gpu_model(name), gpu_memory_as_sold(int(memory_mib) * MIB) if memory_mib.isdecimal() else 0)
