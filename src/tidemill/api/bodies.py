"""Validates the body of a request with pydantic, against the dataclass that its route takes."""

from __future__ import annotations

import dataclasses
import functools
import typing
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StrictBool,
    StrictStr,
    TypeAdapter,
    ValidationError,
)
from typing_extensions import Required, TypedDict

from tidemill.common.records import field_types
from tidemill.inputs.names import closest, shown
from tidemill.model.errors import InputError

MAX_INTEGER = (1 << 63) - 1  # what the store can hold

_T = TypeVar("_T")
_SCALARS = {
    Any: Any,
    str: StrictStr,
    bool: StrictBool,
    int: Annotated[
        int,
        Field(strict=True, ge=-MAX_INTEGER, le=MAX_INTEGER),
        BeforeValidator(lambda value: int(value) if type(value) is float and value.is_integer() else value),
    ],
    float: Annotated[float, Field(strict=True, allow_inf_nan=False)],
}
# By the type of pydantic's error, where its own words are Python's and not JSON's.
_MESSAGES = {
    "tuple_type": "Input should be a valid list.",
    "dict_type": "Input should be an object.",
    "int_type": "Input should be a whole number.",
    "missing": "This key is missing. Add it.",
}


def read_body(cls: type[_T], data: Any) -> _T:
    """No message quotes a value: it may be a secret."""
    try:
        return typing.cast(_T, body_adapter(typing.cast(Any, cls)).validate_python(data))
    except ValidationError as invalid:
        error = invalid.errors()[0]
        where = ".".join(["body", *(shown(step)[1:-1] for step in error["loc"])])
        problem = _MESSAGES.get(error["type"], f"{error['msg']}.")
        raise InputError(f"{where}: {error.get('ctx', {}).get('error', problem)}") from None


@functools.cache
def body_adapter(hint: Any) -> TypeAdapter[Any]:
    return TypeAdapter(_strict(hint))


@functools.cache
def _strict(hint: Any) -> Any:
    """Pydantic's strict mode takes no dict for a dataclass, and its JSON parser no byte that is not UTF-8."""
    if hint in _SCALARS:
        return _SCALARS[hint]
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is None:
        return _strict_record(hint)
    if type(None) in arguments:
        return _strict(arguments[0]) | None
    container: Any = dict if origin is Mapping else origin
    items = tuple(each if each is ... else _strict(each) for each in arguments)
    # Or a large body could have millions of errors.
    return Annotated[container[items], Field(fail_fast=True)]


def _strict_record(cls: Any) -> Any:
    keys = {name: _strict(hint) for name, hint in field_types(cls).items()}
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
        if field.default is field.default_factory is dataclasses.MISSING:
            keys[field.name] = Required[keys[field.name]]

    def refuse_unknown_keys(value: Any) -> Any:
        if isinstance(value, dict) and (unknown := min(value.keys() - keys.keys(), default=None)) is not None:
            meant = closest(unknown, keys)
            cure = f"Did you mean {meant!r}, or is" if meant else "Is"
            raise ValueError(f"unknown key {shown(unknown)}. {cure} the server older than the client?")
        return value

    record = typing.cast(Any, TypedDict)(cls.__name__, keys, total=False)
    return Annotated[record, BeforeValidator(refuse_unknown_keys), AfterValidator(lambda read: cls(**read))]
