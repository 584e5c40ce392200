"""Writes YAML that reads back the same in Tidemill, and in Ray's YAML 1.1."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.tag import Tag

from tidemill.inputs.scalars import TRUTH, Unquoted

MAX_FLOW_CHARS = 70
_TEXT_TAG = Tag(suffix="tag:yaml.org,2002:str")  # never written, but the emitter wants one
_NEVER_FOLD = 1 << 20
_NOT_TEXT = re.compile(r"[-+]?[0-9.][0-9a-fA-FxXoO_.:+\-T ]*(?<![dD])|[-+]?\.(inf|nan)|null|[yn~=]|<<|", re.I)


def dump_yaml(data: object) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.width = _NEVER_FOLD
    yaml.indent(mapping=2, sequence=4, offset=2)
    text = io.StringIO()
    start = [events.StreamStartEvent(), events.DocumentStartEvent(explicit=False)]
    end = [events.DocumentEndEvent(explicit=False), events.StreamEndEvent()]
    yaml.emit([*start, *_events(data), *end], text)
    return text.getvalue()


def _events(value: object) -> Iterator[Any]:
    if isinstance(value, Mapping):
        yield events.MappingStartEvent(None, None, True, flow_style=not value)
        for key, item in value.items():
            yield _scalar(key)
            yield from _events(item)
        yield events.MappingEndEvent()
    elif isinstance(value, list | tuple):
        are_words = all(isinstance(item, str) and " " not in item for item in value)
        is_short = are_words and len(", ".join(value)) <= MAX_FLOW_CHARS
        yield events.SequenceStartEvent(None, None, True, flow_style=is_short)
        for item in value:
            yield from _events(item)
        yield events.SequenceEndEvent()
    else:
        yield _scalar(value)


def _scalar(value: object) -> Any:
    style = None
    if not isinstance(value, str):
        value = "null" if value is None else str(value).lower()
    elif "\n" in value:
        style = "|" if value[0] not in " \n" else '"'
    elif not isinstance(value, Unquoted) and (value.lower() in TRUTH or _NOT_TEXT.fullmatch(value)):
        style = "'"
    return events.ScalarEvent(None, _TEXT_TAG, (True, True, True), str(value), style=style)
