"""Messages as bytes: a header, the message as JSON, and a raw body.

Unknown messages and fields are skipped, so that a newer controller can collect an older agent's attempts.
"""

from __future__ import annotations

import dataclasses
import json
import re
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from tidemill.protocol import forecasts, messages, sessions, wire
from tidemill.protocol.messages import Ended, Key, Overlay

FRAMING_VERSION = 1
MAX_MESSAGE_BYTES = 32 << 20
MAX_BODY_BYTES = 1 << 20
HEADER = struct.Struct(">BII")  # framing version, bytes of JSON, bytes of body

# A job's id becomes part of file names on both sides.
_JOB_ID = re.compile(r"\w[\w.-]{0,127}", re.ASCII)


class ProtocolError(ConnectionError):
    """The other side sent something that makes no sense."""


class Frame(NamedTuple):
    message: object  # None if its type is unknown
    body: bytes = b""


def check_key(key: Key) -> Key:
    if not (_JOB_ID.fullmatch(key.job_id) and type(key.attempt) is int and type(key.rank) is int):
        raise ValueError(f"{key!r:.200} does not name an attempt")
    return key


def _plain(value: Any) -> object:
    return [value.job_id, value.attempt, value.rank] if isinstance(value, Key) else vars(value)


def _key(value: Any) -> Key:
    return check_key(Key(*value))


_to_json = json.JSONEncoder(separators=(",", ":"), default=_plain, check_circular=False).encode
_from_json = json.JSONDecoder().decode
_TYPES: dict[str, type] = {
    name: value
    for module in (forecasts, messages, sessions, wire)
    for name, value in vars(module).items()
    if isinstance(value, type) and dataclasses.is_dataclass(value) and value is not Key
}
_ANNOTATIONS = {kind: {f.name: str(f.type) for f in dataclasses.fields(kind)} for kind in _TYPES.values()}
_JSON_TYPES: dict[str, tuple[type, ...]] = {
    "str": (str,),
    "bool": (bool,),
    "int": (int,),
    "float": (int, float),
    "int | None": (int, type(None)),
    "float | None": (int, float, type(None)),
    "list[str]": (list,),
    "list[int]": (list,),
    "dict[str, str]": (dict,),
    "dict[str, float]": (dict,),
}
_CONVERTERS: dict[str, Callable[[Any], object]] = {
    "Key": _key,
    "Key | None": lambda value: None if value is None else _key(value),
    "list[Key]": lambda values: [_key(value) for value in values],
    "list[float]": lambda values: [float(value) for value in values],
    "list[float | None]": lambda values: [None if value is None else float(value) for value in values],
    "list[Overlay]": lambda values: [_build(Overlay, value) for value in values],
    "Forecast | None": lambda value: None if value is None else _build(forecasts.Forecast, value),
    "list[Allowance]": lambda values: [_build(forecasts.Allowance, value) for value in values],
    "list[Cost]": lambda values: [_build(forecasts.Cost, value) for value in values],
    "Ended": lambda value: _build(Ended, value),
}


def _build(kind: type, fields: dict[str, Any]) -> object:
    annotations = _ANNOTATIONS[kind]
    arguments = {}
    for name, value in fields.items():
        annotation = annotations.get(name)
        if annotation in _CONVERTERS:
            arguments[name] = _CONVERTERS[annotation](value)
        elif annotation is not None:
            if not isinstance(value, _JSON_TYPES[annotation]):
                raise TypeError(f"{kind.__name__}.{name} is not {annotation}")
            arguments[name] = value
    return kind(**arguments)


def encode(message: object, body: bytes = b"") -> bytes:
    text = _to_json([type(message).__name__, vars(message)]).encode("ascii")
    if len(text) > MAX_MESSAGE_BYTES or len(body) > MAX_BODY_BYTES:
        raise ValueError(f"this {type(message).__name__} message is over {MAX_MESSAGE_BYTES >> 20} MiB")
    return b"".join((HEADER.pack(FRAMING_VERSION, len(text), len(body)), text, body))


def decode_message(text: bytes | bytearray) -> object:
    try:
        name, fields = _from_json(text.decode("ascii"))
        return _build(_TYPES[name], fields) if name in _TYPES else None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise ProtocolError(f"a message is malformed: {error!s:.200}") from None


def decode_header(data: bytes | bytearray, offset: int = 0) -> tuple[int, int]:
    """The sizes of the JSON and of the body."""
    version, text_bytes, body_bytes = HEADER.unpack_from(data, offset)
    if version != FRAMING_VERSION:
        raise ProtocolError(f"the other side uses framing version {version}, not {FRAMING_VERSION}")
    if text_bytes > MAX_MESSAGE_BYTES or body_bytes > MAX_BODY_BYTES:
        raise ProtocolError("a frame is over the size limit")
    return text_bytes, body_bytes


class Decoder:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Frame]:
        """The frames that `data` completes, less those of unknown types."""
        buffer = self._buffer
        buffer += data
        frames = []
        position = 0
        while len(buffer) - position >= HEADER.size:
            text_bytes, body_bytes = decode_header(buffer, position)
            body_start = position + HEADER.size + text_bytes
            end = body_start + body_bytes
            if end > len(buffer):
                break
            message = decode_message(buffer[position + HEADER.size : body_start])
            if message is not None:
                frames.append(Frame(message, bytes(memoryview(buffer)[body_start:end])))
            position = end
        del buffer[:position]
        return frames
