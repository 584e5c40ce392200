"""Requests, views and errors as JSON, and the framing of blobs in a batch.

JSON is always written as ASCII. A byte that is not UTF-8, which Python holds as a lone surrogate, thus
travels as an escape such as \\udcff and comes back the same.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import re
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tidemill.model import errors
from tidemill.model.resources import Resources
from tidemill.model.spec import JobRequest

API = "/api/v1"
MAX_JSON_BYTES = 64 << 20
MAX_BATCH_BLOBS = 10_000  # in one question or one batch
MAX_BLOB_HEADER_BYTES = 96
MAX_PAGE_JOBS = 10_000
MAX_WAIT_S = 300.0
MAX_FRAME_BYTES = 1 << 20  # of a session
MAX_INTEGER = (1 << 63) - 1  # what the store can hold
DIGEST_PATTERN = "[0-9a-f]{64}"

_T = TypeVar("_T")
_Reader = Callable[[Any, str], Any]  # takes a value and where it stands, for the error
_BLOB_HEADER = re.compile(rf"({DIGEST_PATTERN}) ([0-9]{{1,19}})\n".encode())


class SignInError(errors.ForbiddenError):
    """The token is missing, unknown or revoked."""


class TooLargeError(errors.InputError):
    """A body is past its stated size."""


class TooFastError(errors.UnavailableError):
    """A client is past its stated rate."""


# The most specific class comes first.
_ERRORS: tuple[tuple[type[errors.TidemillError], str, int], ...] = (
    (SignInError, "unauthorized", 401),
    (errors.ForbiddenError, "forbidden", 403),
    (errors.NotFoundError, "not-found", 404),
    (errors.ConflictError, "conflict", 409),
    (TooLargeError, "too-large", 413),
    (errors.InputError, "input", 400),
    (TooFastError, "too-fast", 429),
    (errors.StoreError, "store", 503),
    (errors.UnavailableError, "unavailable", 503),
    (errors.TidemillError, "failed", 500),
)


def error_to_json(error: errors.TidemillError) -> tuple[int, dict[str, Any]]:
    """The HTTP status and the body."""
    kind, status = next((kind, status) for cls, kind, status in _ERRORS if isinstance(error, cls))
    return status, {"error": {"kind": kind, "message": str(error)}}


def error_from_response(status: int, body: bytes) -> errors.TidemillError:
    """The error to raise for a reply of 400 or above, also one that a proxy wrote."""
    try:
        error = json.loads(body)["error"]
        kind, message = error["kind"], str(error["message"])
    except (ValueError, LookupError, TypeError):
        kind = "unavailable" if status in (429, 502, 503, 504) else "failed"
        message = f"the server answered with HTTP status {status}: {body[:200].decode('utf-8', 'replace')!r}"
    return next((cls for cls, name, _ in _ERRORS if name == kind), errors.TidemillError)(message)


@functools.cache
def _field_names(cls: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls))


def _members(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    return {name: getattr(value, name) for name in _field_names(value.__class__)}


_ENCODER = json.JSONEncoder(separators=(",", ":"), default=_members, check_circular=False)


def dumps(value: Any) -> bytes:
    """Plain data and views, nested in any way."""
    return _ENCODER.encode(value).encode("ascii")


def loads(body: bytes | bytearray) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise errors.InputError(f"the body is not valid JSON: {error}") from None


def request_to_json(request: JobRequest) -> dict[str, Any]:
    """Leaves out defaults, so that an older server refuses only the options that it lacks."""
    spec = {
        field.name: getattr(request.spec, field.name)
        for field in dataclasses.fields(request.spec)
        if getattr(request.spec, field.name) != field.default
    }
    need = {name: amount for name, amount in request.spec.need._asdict().items() if amount}
    spec.update(need=need, env=dict(request.spec.env))
    return {"spec": spec, "rows": request.rows, "secret_values": dict(request.secret_values)}


def body_from_json(cls: type[_T], data: Any) -> _T:
    """Builds a dataclass. Checks types, and refuses unknown keys."""
    return typing.cast(_T, _reader(typing.cast(Any, cls), True)(data, "body"))


def view_from_json(cls: type[_T], data: Any) -> _T:
    """Builds a view, or a `list[View]`. Keys that a newer server added are ignored."""
    try:
        return typing.cast(_T, _reader(typing.cast(Any, cls), False)(data, "reply"))
    except errors.InputError as error:
        raise errors.TidemillError(f"{error}; do the client's and the server's versions match?") from None


def blob_header(digest: str, size_bytes: int) -> bytes:
    """In a batch, this line comes before the bytes of each blob."""
    return f"{digest} {size_bytes}\n".encode("ascii")


def parse_blob_header(line: bytes) -> tuple[str, int]:
    if not (match := _BLOB_HEADER.fullmatch(line)):
        raise errors.InputError(
            "each blob of a batch must follow a line with its SHA-256, a space and its size"
        )
    return match[1].decode("ascii"), int(match[2])


def _expect(holds: bool, where: str, what: str) -> None:
    # The value is never quoted: it may be a secret.
    if not holds:
        raise errors.InputError(f"{where} must be {what}")


def _read_text(value: Any, where: str) -> Any:
    _expect(type(value) is str, where, "a string")
    return value


def _read_flag(value: Any, where: str) -> Any:
    _expect(type(value) is bool, where, "true or false")
    return value


def _read_integer(value: Any, where: str) -> int:
    is_whole = type(value) is int or (type(value) is float and value.is_integer())
    _expect(is_whole and abs(value) <= MAX_INTEGER, where, "a whole number that fits in 64 bits")
    return int(value)


def _read_number(value: Any, where: str) -> Any:
    is_finite = (
        math.isfinite(value) if type(value) is float else type(value) is int and abs(value) <= MAX_INTEGER
    )
    _expect(is_finite, where, "a finite number")
    return value


_SCALARS: dict[Any, _Reader] = {
    Any: lambda value, where: value,
    str: _read_text,
    bool: _read_flag,
    int: _read_integer,
    float: _read_number,
}


@functools.cache
def _reader(hint: Any, strict: bool) -> _Reader:
    """A function that checks and converts JSON for a type annotation."""
    if hint in _SCALARS:
        return _SCALARS[hint]
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is None:
        return _record_reader(hint, strict)
    read = _reader(arguments[1] if origin in (dict, Mapping) else arguments[0], strict)

    def read_sequence(value: Any, where: str) -> Any:
        _expect(isinstance(value, (list, tuple)), where, "a list")
        return origin([read(item, where + "[]") for item in value])

    def read_mapping(value: Any, where: str) -> Any:
        _expect(isinstance(value, dict), where, "an object")
        return {key: read(item, f"each value of {where}") for key, item in value.items()}

    if origin in (types.UnionType, typing.Union):
        return lambda value, where: None if value is None else read(value, where)
    return read_sequence if origin in (list, tuple) else read_mapping


def _record_reader(cls: Any, strict: bool) -> _Reader:
    readers = {name: _reader(hint, strict) for name, hint in typing.get_type_hints(cls).items()}
    required = {
        field.name
        for field in (() if cls is Resources else dataclasses.fields(cls))
        if field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
    }

    def read_record(value: Any, where: str) -> Any:
        _expect(isinstance(value, dict), where, "an object")
        if strict and (unknown := value.keys() - readers.keys()):
            raise errors.InputError(
                f"{where} has the unknown key {min(unknown)[:80]!r}; is the server older?"
            )
        if missing := required - value.keys():
            raise errors.InputError(f"{where} lacks {min(missing)!r}")
        return cls(
            **{key: readers[key](item, f"{where}.{key}") for key, item in value.items() if key in readers}
        )

    return read_record
