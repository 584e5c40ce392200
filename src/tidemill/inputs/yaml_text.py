"""Reads YAML with every scalar left as text, so that `no`, `1.10` and `007` reach their reader as typed."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.reader import ReaderError

from tidemill.inputs.names import shown
from tidemill.inputs.scalars import Unquoted
from tidemill.inputs.text import CodePage, FilePath, error_at, read_text
from tidemill.model.errors import InputError
from tidemill.model.resources import MIB

MAX_YAML_BYTES = 4 * MIB
MAX_DEPTH = 32
# Both are counted with aliases written out, as whoever reads the result will meet them.
MAX_VALUES = 300_000
MAX_EXPANDED_CHARS = 64 * MIB
_MERGE_KEY = "<<"
_STANDARD_TAG = re.compile(
    r"!|tag:yaml\.org,2002:(str|int|float|bool|null|map|seq|merge|timestamp|python/tuple)"
)
_NON_BREAKING_INDENT = re.compile("^ *[\u00a0\u2007\u202f\u3000]")
_NON_BREAKING_SPACE = re.compile("(^ *-?|:)[\u00a0\u2007\u202f\u3000]")


class _Map(dict[str, Any]):
    __slots__ = ("lines",)
    lines: dict[str, int]


class _List(list[Any]):
    __slots__ = ("lines",)
    lines: list[int]


@dataclass(frozen=True)
class Document:
    """`data` holds dicts, lists, text (`Unquoted` if it had no quotes) and None for what was left empty."""

    source: FilePath
    data: Any

    def line_of(self, path: Sequence[str | int]) -> int | None:
        """The line of the value that these keys and indexes lead to, or of the nearest one on the way."""
        value, line = self.data, None
        for step in path:
            try:
                value, line = value[step], value.lines[step]
            except (AttributeError, LookupError, TypeError):
                break
        return line

    def error(self, path: Sequence[str | int], message: str) -> InputError:
        return error_at(self.source, self.line_of(path), message)


def read_yaml(
    path: FilePath, max_bytes: int = MAX_YAML_BYTES, *, code_page: CodePage = CodePage.READ
) -> Document:
    return parse_yaml(read_text(path, max_bytes, code_page=code_page), path)


def parse_yaml(text: str, source: FilePath) -> Document:
    try:
        return Document(source, _Builder(YAML(typ="safe", pure=True).parse(text), source).document())
    except InputError:
        raise
    except MarkedYAMLError as error:
        raise _syntax_error(error, text, source) from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise error_at(source, line, f"remove the control character U+{error.character:04X}.") from None
    except (YAMLError, AssertionError, ValueError, OverflowError):
        # The parser raises these for an unknown %YAML version, and an escape that is beyond Unicode.
        raise error_at(source, None, "this is not valid YAML. Check its directives and escapes.") from None


def _syntax_error(error: MarkedYAMLError, text: str, source: FilePath) -> InputError:
    """Leaves out the parser's excerpt of the file, which may hold a secret."""
    lines = text.split("\n")
    index = min((error.problem_mark or error.context_mark).line, len(lines) - 1)
    cause = str(error.problem)
    if error.context and error.context_mark and error.context_mark.line != index:
        cause += f" ({error.context} from line {error.context_mark.line + 1})"
    suspects = [number for number, line in enumerate(lines[: index + 2]) if _NON_BREAKING_SPACE.search(line)]
    if suspects:
        index, cause, cure = suspects[0], "there is a non-breaking space", "Retype it as an ordinary one."
    elif "\t" in lines[index]:
        cause, cure = "there is a tab", "Use spaces."
    elif "escape" in cause:
        cure = "Put text that has backslashes in single quotes."
    else:
        cure = "Check the indentation and brackets, and quote text that has ': ' or begins with a symbol."
    return error_at(source, index + 1, f"this is not valid YAML: {cause}. {cure}")


class _Anchored(NamedTuple):
    value: Any
    values: int
    chars: int
    height: int


class _Builder:
    """Builds the values straight from the parser's events, so that limits act before memory is spent."""

    def __init__(self, stream: Iterator[Any], source: FilePath) -> None:
        self._stream = stream
        self._source = source
        self._anchors: dict[str, _Anchored] = {}
        self._values = 0
        self._chars = 0
        self._deepest = 0

    def document(self) -> Any:
        data = None
        for event in self._stream:
            if isinstance(event, events.NodeEvent):
                value = self._value(event, 0)
                if data is not None and value is not None:
                    raise self._error(event, "a second YAML document begins. Remove the '---' above it.")
                data = data if value is None else value
        return data

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, events.AliasEvent):
            return self._alias(event, depth)
        if event.tag is not None and not _STANDARD_TAG.fullmatch(str(event.tag)):
            raise self._error(event, f"the tag {shown(event.tag)} is not supported. Quote text with a '!'.")
        values, chars, deepest = self._values, self._chars, self._deepest
        self._deepest = depth
        self._count(event, 1, len(getattr(event, "value", "")), depth)
        if isinstance(event, events.MappingStartEvent):
            value: Any = self._mapping(depth + 1)
        elif isinstance(event, events.SequenceStartEvent):
            value = self._sequence(depth + 1)
        elif event.style or str(event.tag).endswith((":str", "!")):
            value = str(event.value).replace("\a", "") if event.style == ">" else str(event.value)
        else:
            value = Unquoted(event.value) if event.value else None
        if event.anchor:
            counts = (self._values - values, self._chars - chars, self._deepest - depth)
            self._anchors[event.anchor] = _Anchored(value, *counts)
        self._deepest = max(self._deepest, deepest)
        return value

    def _alias(self, event: Any, depth: int) -> Any:
        anchored = self._anchors.get(event.anchor)
        if anchored is None:
            raise self._error(
                event, "this alias has no finished anchor above. Quote text that begins with '*'."
            )
        self._count(event, anchored.values, anchored.chars, depth + anchored.height)
        return anchored.value

    def _sequence(self, depth: int) -> _List:
        items = _List()
        items.lines = []
        while not isinstance(event := next(self._stream), events.SequenceEndEvent):
            items.lines.append(event.start_mark.line + 1)
            items.append(self._value(event, depth))
        return items

    def _mapping(self, depth: int) -> _Map:
        mapping = _Map()
        mapping.lines = {}
        merged: list[Any] = []
        while not isinstance(event := next(self._stream), events.MappingEndEvent):
            key = self._value(event, depth)
            if not isinstance(key, str):
                raise self._error(event, "a key must be text. Quote a value that begins with '{' or '['.")
            if key in mapping:
                first = mapping.lines[key]
                raise self._error(event, f"duplicate key {shown(key)}, first on line {first}. Keep one.")
            if _NON_BREAKING_INDENT.match(key):
                raise self._error(event, "indent with ordinary spaces, not non-breaking ones.")
            value = self._value(next(self._stream), depth)
            if isinstance(key, Unquoted) and key == _MERGE_KEY:
                merged += value if isinstance(value, list) else [value]
                if not all(isinstance(other, _Map) for other in merged):
                    raise self._error(event, "'<<' merges mappings only. Point it at one.")
            else:
                mapping[str(key)], mapping.lines[str(key)] = value, event.start_mark.line + 1
        for other in merged:
            for key in [key for key in other if key not in mapping]:
                mapping[key], mapping.lines[key] = other[key], other.lines[key]
        return mapping

    def _count(self, event: Any, values: int, chars: int, depth: int) -> None:
        self._values += values
        self._chars += chars
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise self._error(event, f"values are nested deeper than the limit of {MAX_DEPTH}. Flatten them.")
        if self._values > MAX_VALUES or self._chars > MAX_EXPANDED_CHARS:
            raise self._error(
                event,
                f"with its aliases written out, the file passes the limit of {MAX_VALUES:,} values or "
                f"{MAX_EXPANDED_CHARS // MIB} MiB. Split it, or use fewer aliases.",
            )

    def _error(self, event: Any, message: str) -> InputError:
        return error_at(self._source, event.start_mark.line + 1, message)
