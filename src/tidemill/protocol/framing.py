"""Messages as bytes: a header, the message as JSON, and a raw body.

Unknown messages and fields are skipped, so that a newer controller can collect an older agent's attempts.
"""

from __future__ import annotations

import dataclasses
import json
import struct
from typing import NamedTuple

from tidemill.common.records import from_peer
from tidemill.protocol import (
    forecasts,
    inputs,
    messages,
    objects,
    sessions,
    signing,
    start_sequence,
    usage,
    wire,
)

FRAMING_VERSION = 1
MAX_MESSAGE_BYTES = 32 << 20
MAX_BODY_BYTES = 1 << 20
HEADER = struct.Struct(">BII")  # framing version, bytes of JSON, bytes of body


class ProtocolError(ConnectionError):
    """The other side sent something that makes no sense."""


class Frame(NamedTuple):
    message: object  # None if its type is unknown
    body: bytes = b""


_to_json = json.JSONEncoder(separators=(",", ":"), default=vars, check_circular=False).encode
_from_json = json.JSONDecoder().decode
_TYPES: dict[str, type] = {
    name: value
    for module in (forecasts, inputs, messages, objects, sessions, signing, start_sequence, usage, wire)
    for name, value in vars(module).items()
    if isinstance(value, type) and dataclasses.is_dataclass(value)
}


def encode(message: object, body: bytes = b"") -> bytes:
    text = _to_json([type(message).__name__, message]).encode("ascii")
    if len(text) > MAX_MESSAGE_BYTES or len(body) > MAX_BODY_BYTES:
        raise ValueError(f"this {type(message).__name__} message is over {MAX_MESSAGE_BYTES >> 20} MiB")
    return b"".join((HEADER.pack(FRAMING_VERSION, len(text), len(body)), text, body))


def decode_message(text: bytes | bytearray) -> object:
    try:
        name, fields = _from_json(text.decode("ascii"))
        return from_peer(_TYPES[name], fields) if name in _TYPES else None
    except (ValueError, TypeError, RecursionError) as error:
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
