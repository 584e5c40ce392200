"""Instance types, and which of them a pool may use."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from tidemill.model.errors import InputError
from tidemill.providers.ec2.settings import Ec2Pool

X86_64, ARM64 = "x86_64", "arm64"

# By name, since price lists have no such column, and EC2's own CurrentGeneration flag is false for
# families that are still the best buy.
_BURSTABLE = re.compile(r"t\d[a-z]*\.")
_OLD = re.compile(r"(a1|[cmr][1-4]|cc2|cr1|hs1|[di]2|g[23]s?|p2|p3)\.")
# Other makers' accelerators, Macs, shares of a GPU, and machines that are sold in one zone or by contract.
_SPECIAL = re.compile(r"(inf\d|trn\d|dl\d|vt\d|f\d|g4ad|gr?6f|mac|hpc\d|u-|u\d)[\w-]*\.|.*\.metal")


@dataclass(frozen=True, slots=True)
class InstanceType:
    name: str
    arch: str
    vcpus: float
    memory_bytes: int  # nominal
    gpus: int = 0
    gpu_model: str = ""
    store_bytes: int = 0  # of instance store
    on_demand_usd: float | None = None  # an hour
    spot_usd: float | None = None
    gpu_memory_bytes: int = 0  # of each device, as it is sold


def gpu_model_name(text: str) -> str:
    return "-".join(text.upper().split())


def is_burstable(name: str) -> bool:
    return bool(_BURSTABLE.match(name))


def is_default_choice(name: str) -> bool:
    return not (is_burstable(name) or _OLD.match(name) or _SPECIAL.match(name))


def select_types(pool: Ec2Pool, known: Sequence[InstanceType], source: str) -> list[InstanceType]:
    """The types that the pool allows. `source` says, for errors, where `known` came from."""
    if pool.instance_types:
        names = [kind.name for kind in known]
        wanted = {name for pattern in pool.instance_types for name in _matches(pool, pattern, names, source)}
        chosen = [kind for kind in known if kind.name in wanted]
    else:
        # A short list of the user's own may hold nothing but, say, burstable types.
        chosen = [kind for kind in known if is_default_choice(kind.name)] or list(known)
    suited = [kind for kind in chosen if pool.arch in (None, kind.arch)]
    if not suited:
        raise InputError(
            f"pool {pool.name}: none of its instance types in {source} is {pool.arch}. "
            "Change arch or instance_types."
        )
    return suited


def _matches(pool: Ec2Pool, pattern: str, names: Sequence[str], source: str) -> list[str]:
    found = [name for name in names if fnmatchcase(name, pattern.lower())]
    if found:
        return found
    families = sorted({name.split(".")[0] + ".*" for name in names})
    is_family = "." not in pattern or pattern.endswith("*")
    close = difflib.get_close_matches(pattern.lower(), families if is_family else names, n=1)
    cure = f"Did you mean {close[0]!r}?" if close else "Use names or patterns such as 'c6a.large' or 'g5.*'."
    raise InputError(f"pool {pool.name}: instance_types: {pattern!r} matches no type in {source}. {cure}")
