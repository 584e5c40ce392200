"""An entry of a pool's `hosts`, in each way that it may be written."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tidemill.config.limits import GPU_MODEL, MAX_CPUS, MAX_GPUS
from tidemill.config.units import size
from tidemill.config.value_types import (
    FLAG,
    BadValue,
    Setting,
    ValueType,
    either,
    expected,
    list_of,
    name,
    number,
    record,
    whole,
)
from tidemill.inputs.names import shown
from tidemill.model.resources import MIB

MAX_HOSTS = 200  # each has an ssh process and three open files in the controller
_A_HOST = "a host as ssh takes it, such as gpu-box or me@10.0.0.5:2222"
# Nothing that ssh would take for an option, or that a ProxyCommand's shell would act on.
_SPELLING = re.compile(
    r"(?:ssh://)?(?P<user>\w[\w.@+\\-]*@)?"
    r"(?:(?:(?P<host>\w[\w.+-]*)|\[(?P<bracketed>[\w:.%]+)\])(?::(?P<port>[0-9]+))?|(?P<bare>[\w:.%]+))/?"
)
_PORT = whole(1, 65535)


@dataclass(frozen=True)
class Host:
    name: str  # as it was typed
    destination: str
    port: int | None = None
    # None means what the machine has.
    cpus: float | None = None
    memory_bytes: int | None = None
    gpus: int | tuple[int, ...] | None = None  # how many, or which
    gpu_model: str | None = None
    scratch_bytes: int | None = None
    containers: bool | None = None
    address: str | None = None  # at which the pool's other hosts reach it


def _parse(typed: str) -> Host:
    parts = _SPELLING.fullmatch(typed)
    if parts is None:
        raise BadValue(
            f"expected {_A_HOST}, but found {shown(typed)}. Keys, jump hosts and other options go in your "
            "ssh config."
        )
    if address := parts["bracketed"] or parts["bare"]:
        try:
            ipaddress.IPv6Address(address)
        except ValueError:
            raise expected(_A_HOST, typed) from None
    try:
        port = _PORT.read(parts["port"]) if parts["port"] else None
    except BadValue:
        raise BadValue(f"the port of {shown(typed)} is not from 1 to 65535. Mend it.") from None
    return Host(typed, (parts["user"] or "") + (parts["host"] or address), port)


def _read_gpus(value: object) -> object:
    if isinstance(value, str) and "," in value:
        raise BadValue(
            "expected a number or a list, but found text with commas. Write them as a list: [2, 3]."
        )
    return (_GPU_NUMBERS if isinstance(value, list | tuple) else _GPU_COUNT).read(value)


_TEXT = name(_A_HOST)
_NAME = _TEXT.then(_parse)
_GPU_COUNT = whole(0, MAX_GPUS)
_GPU_NUMBERS = list_of(whole(0, MAX_GPUS - 1), MAX_GPUS)
_ENTRY = record(
    [
        Setting("host", _NAME, "The host, as ssh takes it.", required=True),
        Setting("cpus", number(0.001, MAX_CPUS), "The cpus that jobs may use. Default: all."),
        Setting("memory", size(MIB), "The memory that jobs may use. Default: all."),
        Setting(
            "gpus",
            either(_read_gpus, _GPU_COUNT, _GPU_NUMBERS),
            "A list of the GPUs that jobs may use, as nvidia-smi numbers them, or how many. Default: all.",
        ),
        Setting("gpu_model", GPU_MODEL, "The name that jobs may ask for the GPUs by."),
        Setting("scratch", size(), "The scratch space that jobs may ask for. Default: the disk's size."),
        Setting("containers", FLAG, "Whether it takes jobs with --image. Default: if an engine is found."),
        Setting(
            "address",
            name("an address or a host name", r"[\w:][\w.:%-]*"),
            "Where the other hosts of a gang reach it. Default: where ssh did.",
        ),
    ]
)


def _read_host(value: object) -> Host:
    if not isinstance(value, Mapping):
        return _parse(_TEXT.read(value))
    values = _ENTRY.read(value)
    host: Host = replace(values.pop("host"), **values)
    if host.gpu_model and host.gpus in (0, ()):
        raise BadValue("the host has no GPUs in `gpus`. Remove one of the two.", "gpu_model")
    return host


def _each_once(hosts: tuple[Host, ...]) -> tuple[Host, ...]:
    if not hosts:
        raise BadValue("there is no host. Name one, or remove the pool.")
    seen = set()
    for host in hosts:
        if (login := (host.destination, host.port)) in seen:
            raise BadValue(f"{shown(host.name)} is listed twice. Keep one.")
        seen.add(login)
    return hosts


HOSTS: ValueType = list_of(either(_read_host, _NAME, _ENTRY), MAX_HOSTS, commas=True).then(_each_once)
