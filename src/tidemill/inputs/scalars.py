"""What unquoted YAML text means, for the readers that want more than text."""

from __future__ import annotations

import re
from collections.abc import Container, Mapping
from typing import Any

TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NULLS = ("~", "null", "Null", "NULL")
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,18}")


class Unquoted(str):
    """Text that stood in a YAML file without quotes."""

    __slots__ = ()


def is_null(value: object) -> bool:
    return value is None or (isinstance(value, Unquoted) and value in _NULLS)


def typed(value: Any, text_keys: Container[str] = ()) -> Any:
    """A copy with unquoted truth values, nulls and whole numbers converted, except under `text_keys`."""
    if isinstance(value, Mapping):
        return {
            key: str(item) if key in text_keys and _is_scalar(item) else typed(item, text_keys)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [typed(item, text_keys) for item in value]
    if not isinstance(value, Unquoted):
        return value
    if is_null(value):
        return None
    return int(value) if _WHOLE.fullmatch(value) else TRUTH.get(value.lower(), str(value))


def _is_scalar(value: object) -> bool:
    return isinstance(value, str | int | float) and not is_null(value)
