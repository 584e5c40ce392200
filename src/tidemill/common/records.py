"""Dataclasses and named tuples to and from JSON, by their type annotations.

This reads what Tidemill wrote itself, where pydantic is absent or too slow to load: in the agent, the client
and the store. JSON is always written as ASCII. A byte that is not UTF-8, which Python holds as a lone
surrogate, thus travels as an escape such as \\udcff and comes back the same.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import re
import sys
import typing
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any, TypeVar

_T = TypeVar("_T")
_Reader = Callable[[Any], Any]
_SCALARS = {
    str: (str, "a string"),
    bool: (bool, "true or false"),
    int: (int, "a whole number"),
    float: ((int, float), "a number"),
}


class ShapeError(ValueError):
    """JSON does not match its annotation. The value is never quoted: it may be a secret."""


@functools.cache
def field_types(cls: Any) -> dict[str, Any]:
    if sys.version_info >= (3, 10) or not dataclasses.is_dataclass(cls):
        return typing.get_type_hints(cls)
    # Python 3.9 cannot evaluate `X | None`.
    names = {**vars(sys.modules[cls.__module__]), "Optional": typing.Optional}
    optional = re.compile(r"(\w+(?:\[.*\])?) \| None")
    return {f.name: eval(optional.sub(r"Optional[\1]", f.type), names) for f in dataclasses.fields(cls)}


@functools.cache
def _named_tuple_fields(cls: type) -> list[str]:
    return [name for name, hint in field_types(cls).items() if hasattr(hint, "_asdict")]


def fields_of(record: Any, cls: type | None = None) -> dict[str, Any]:
    """Its fields by name, or only those of its base class `cls`. A named tuple among them becomes a dict."""
    cls = cls or record.__class__
    fields = {name: getattr(record, name) for name in field_types(cls)}
    for name in _named_tuple_fields(cls):
        fields[name] = fields[name]._asdict()
    return fields


def _encodable(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else fields_of(value)


to_json = json.JSONEncoder(separators=(",", ":"), default=_encodable, check_circular=False).encode


def from_peer(hint: type[_T], data: Any) -> _T:
    """For what another version may have written: checks each type, and skips unknown keys.

    A record that has a method `check` may refuse its values there, with ValueError.
    """
    return typing.cast(_T, _reader(typing.cast(Any, hint), True)(data))


def from_stored(hint: type[_T], data: Any) -> _T:
    """For this version's own format: checks no type, and an unknown key is an error."""
    return typing.cast(_T, _reader(typing.cast(Any, hint), False)(data))


def _unchanged(value: Any) -> Any:
    return value


def _expecting(types: Any, what: str, convert: _Reader = _unchanged) -> _Reader:
    def read(value: Any) -> Any:
        if not isinstance(value, types):
            raise ShapeError(f" must be {what}")
        return convert(value)

    return read


@functools.cache
def _reader(hint: Any, checks: bool) -> _Reader:
    if hint is Any or hint in _SCALARS:
        return _expecting(*_SCALARS[hint]) if checks and hint is not Any else _unchanged
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is None:
        return hint if issubclass(hint, Enum) else _record_reader(hint, checks)
    item_hint = arguments[1] if origin in (dict, Mapping) else arguments[0]
    read = _reader(item_hint, checks)

    def read_all(items: Any) -> Any:
        is_ready = read is _unchanged or set(map(type, items)) <= {item_hint}
        return items if is_ready else map(read, items)

    if origin in (dict, Mapping):
        return _expecting(dict, "an object", lambda value: dict(zip(value, read_all(value.values()))))
    if origin in (list, set, frozenset) or arguments[1:] == (...,):
        return _expecting((list, tuple), "a list", lambda value: origin(read_all(value)))
    if arguments[1:] == (type(None),):
        return read if read is _unchanged else lambda value: None if value is None else read(value)
    raise TypeError(f"{hint} cannot be read from JSON")


def _record_reader(cls: Any, checks: bool) -> _Reader:
    hints = field_types(cls)
    readers = {name: read for name in hints if (read := _reader(hints[name], checks)) is not _unchanged}

    def read_record(value: Any) -> Any:
        fields = dict(zip(hints, value) if isinstance(value, list) else value)  # a list has them in order
        for name in fields.keys() - hints.keys() if checks else ():
            del fields[name]
        for name, read in readers.items():
            if name in fields and type(fields[name]) is not hints[name]:
                try:
                    fields[name] = read(fields[name])
                except ShapeError as error:
                    raise ShapeError(f".{name}{error}") from None
        try:
            record = cls(**fields)
        except TypeError as error:
            raise ShapeError(f" has the wrong keys: {error}") from None
        if checks and hasattr(cls, "check"):
            record.check()
        return record

    return _expecting((dict, list), "an object", read_record)
