"""Sizes and durations, as people write them."""

from __future__ import annotations

import re
from datetime import timedelta

from tidemill.common.formatting import describe_bytes
from tidemill.config.value_types import BadValue, ValueType, as_number, expected
from tidemill.inputs.names import shown
from tidemill.inputs.numbers import MAX_NUMBER_CHARS
from tidemill.model.resources import MIB

MAX_SIZE_BYTES = 1 << 50
DAY_S = 86400.0
MAX_DURATION_S = 3650 * DAY_S

_AMOUNT = r"[-+]?[0-9.,]+(?:e[-+]?[0-9]+)?"
_SIZE = re.compile(rf"({_AMOUNT})\s*(b|bytes?|[kmgtp]i?b?)?")
_DURATION_PART = re.compile(rf"({_AMOUNT})\s*([a-z]+)\s*")
_CLOCK = re.compile(r"(?:([0-9]+)-)?([0-9]+):([0-5][0-9]):([0-5][0-9])")
_SECONDS = {
    word: seconds
    for words, seconds in (
        ("ms", 0.001),
        ("s sec secs second seconds", 1.0),
        ("m min mins minute minutes", 60.0),
        ("h hr hrs hour hours", 3600.0),
        ("d day days", DAY_S),
        ("w week weeks", 7 * DAY_S),
    )
    for word in words.split()
}
_A_SIZE = "a size such as 512MiB or 8GiB"
_A_DURATION = "a duration such as 30s, 5m or 1h30m"


def size(
    minimum_bytes: int = 0, maximum_bytes: int = MAX_SIZE_BYTES, *, bare_unit_bytes: int = 0
) -> ValueType:
    """Read into bytes. G, GB and GiB all mean 1024 MiB, as they do for Docker and Slurm."""

    def read(value: object) -> int:
        amount, unit = _amount_and_unit(value)
        if amount < 0:
            raise BadValue(f"{shown(value)} is negative. Give {_A_SIZE}.")
        if unit:
            amount *= 1024 ** "bkmgtp".index(unit[0])
        elif bare_unit_bytes and amount < MIB:
            amount *= bare_unit_bytes
        elif 0 < amount < MIB:  # nobody means so few bytes
            raise BadValue(f"{shown(value)} has no unit. Write {amount:g}GiB or {amount:g}MiB.")
        if not minimum_bytes <= amount <= maximum_bytes:
            limits = f"{describe_bytes(minimum_bytes)} to {describe_bytes(maximum_bytes)}"
            raise expected(f"a size from {limits}", value)
        return round(amount)

    pattern = r"^[0-9.,]+ *([KkMmGgTtPp][Ii]?)?[Bb]?$"
    schema = {"type": ["string", "number"], "pattern": pattern, "minimum": 0, "maximum": maximum_bytes}
    return ValueType(read, schema, "_bytes")


def _amount_and_unit(value: object) -> tuple[float, str | None]:
    if isinstance(value, int | float):
        return as_number(value), None
    match = _SIZE.fullmatch(value.strip().lower()) if isinstance(value, str) else None
    if not match:
        raise expected(_A_SIZE, value)
    return as_number(match[1]), match[2]


def duration(minimum_s: float = 0.0, maximum_s: float = MAX_DURATION_S) -> ValueType:
    """Read into seconds, which is also what a bare number means."""

    def read(value: object) -> float:
        seconds = _seconds(value)
        if seconds < 0:
            raise BadValue(f"{shown(value)} is negative. Give {_A_DURATION}.")
        if not minimum_s <= seconds <= maximum_s:
            limits = f"{describe_duration(minimum_s)} to {describe_duration(maximum_s)}"
            raise expected(f"a duration from {limits}", value)
        return seconds

    pattern = r"^(([0-9.,]+ *[A-Za-z]+ *)+|[0-9.,]+|([0-9]+-)?[0-9]+:[0-5][0-9]:[0-5][0-9])$"
    schema = {"type": ["string", "number"], "pattern": pattern, "minimum": minimum_s, "maximum": maximum_s}
    return ValueType(read, schema, "_s")


def _seconds(value: object) -> float:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, int | float):
        return as_number(value)
    if not isinstance(value, str) or len(value) > MAX_NUMBER_CHARS:
        raise expected(_A_DURATION, value)
    words = value.strip().lower()
    if re.fullmatch(_AMOUNT, words):
        return as_number(words)
    if clock := _CLOCK.fullmatch(words):
        return sum(
            int(part or 0) * unit for part, unit in zip(clock.groups(), (DAY_S, 3600, 60, 1), strict=True)
        )
    parts = _DURATION_PART.findall(words)
    if not parts or _DURATION_PART.sub("", words) or any(unit not in _SECONDS for _, unit in parts):
        raise expected(_A_DURATION, value)
    if any(amount.startswith("-") for amount, _ in parts):
        raise BadValue(f"{shown(value)} is negative. Give {_A_DURATION}.")
    return sum(as_number(amount) * _SECONDS[unit] for amount, unit in parts)


def describe_duration(seconds: float) -> str:
    """In the largest unit that holds it whole, in a form that reads back."""
    for unit in "dhm":
        if seconds and seconds % _SECONDS[unit] == 0:
            return f"{seconds / _SECONDS[unit]:.0f}{unit}"
    return f"{seconds:.10g}s"


def parse_duration(value: object, option: str) -> float:
    """Seconds, for a command's own option, which the error names."""
    return float(duration().read_at(option, value))
