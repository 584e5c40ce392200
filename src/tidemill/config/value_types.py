"""The types of value that settings take. Each has its check and its JSON Schema side by side.

A check takes text (from a command line or YAML) or the matching Python value, and raises BadValue.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tidemill.inputs.names import fold, shown, suggest
from tidemill.inputs.numbers import NumberError, parse_number
from tidemill.inputs.scalars import TRUTH, is_null
from tidemill.model.errors import InputError

MAX_NAME_CHARS = 200
MAX_ITEMS = 1000
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


class BadValue(InputError):
    """What is wrong with a value, and the keys and indexes that lead to it."""

    def __init__(self, message: str, *path: str | int) -> None:
        super().__init__(message)
        self.message = message
        self.path = path

    def __str__(self) -> str:
        steps = "".join(
            f"[{step}]" if isinstance(step, int) else f".{shown(step)[1:-1]}" for step in self.path
        )
        return f"{steps.removeprefix('.')}: {self.message}" if steps else self.message


class UnknownKey(BadValue):
    def __init__(self, key: str, hint: str) -> None:
        super().__init__(f"unknown key. {hint}", key)
        self.hint = hint


class ValueType(NamedTuple):
    read: Callable[[Any], Any]
    schema: dict[str, Any]
    unit: str = ""  # of what it reads, as the end of an attribute's name: "_s" or "_bytes"

    def read_at(self, step: str | int, value: object) -> Any:
        try:
            return self.read(value)
        except BadValue as problem:
            raise BadValue(problem.message, step, *problem.path) from None

    def then(self, refine: Callable[[Any], Any]) -> ValueType:
        return ValueType(lambda value: refine(self.read(value)), self.schema)


class Setting(NamedTuple):
    name: str
    type: ValueType
    help: str
    attribute: str = ""  # its name once checked; by default its name and its type's unit
    aliases: tuple[str, ...] = ()
    required: bool = False

    @property
    def target(self) -> str:
        return self.attribute or self.name + self.type.unit


def expected(what: str, value: object) -> BadValue:
    if isinstance(value, Mapping | list | tuple):
        found = "a mapping" if isinstance(value, Mapping) else "a list"
    else:
        found = "nothing" if value is None else shown(value)
    return BadValue(f"expected {what}, but found {found}.")


def as_text(value: object) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        raise BadValue("expected text, but found a mapping. In YAML, quote text that has ': ' or '{'.")
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise expected("text", value)
    return str.__str__(value) if isinstance(value, str) else str(value)


def text(max_bytes: int, *, may_be_empty: bool = False) -> ValueType:
    """Any text that can be passed to a program. It may be private, so no message shows it."""

    def read(value: object) -> str:
        content = as_text(value)
        if "\0" in content:
            raise BadValue("it holds a NUL byte, which no program can be given. Remove it.")
        try:
            size_bytes = len(content.encode("utf-8", "surrogateescape"))
        except UnicodeEncodeError:
            raise BadValue("it is not valid Unicode. Remove the lone surrogate.") from None
        if size_bytes > max_bytes:
            raise BadValue(f"{size_bytes:,} bytes is over the limit of {max_bytes:,}. Put it in a file.")
        if not may_be_empty and not content.strip():
            raise BadValue("it is empty. Give it a value, or leave it out.")
        return content

    return ValueType(read, {"type": ["string", "number", "boolean"], "maxLength": max_bytes})


def name(what: str = "a name", pattern: str = ".+", max_chars: int = MAX_NAME_CHARS) -> ValueType:
    """One line of text, without the spaces around it."""

    def read(value: object) -> str:
        content = as_text(value).strip()
        if len(content) > max_chars:
            raise BadValue(f"it is longer than the limit of {max_chars} characters. Shorten it.")
        if _CONTROL.search(content):
            raise BadValue(f"{shown(content)} has a control character or is not UTF-8. Retype it.")
        if not re.fullmatch(pattern, content):
            raise expected(what, content)
        return content

    return ValueType(
        read, {"type": ["string", "number"], "pattern": f"^(?:{pattern})$", "maxLength": max_chars}
    )


def choice(*choices: str, **synonyms: str) -> ValueType:
    meanings = {fold(word): meaning for word, meaning in [*synonyms.items(), *((c, c) for c in choices)]}

    def read(value: object) -> str:
        word = as_text(value)
        if fold(word) not in meanings:
            raise BadValue(f"{shown(word)} is not known. {suggest(word, choices)}")
        return meanings[fold(word)]

    return ValueType(read, {"enum": [*choices, *synonyms]})


def as_number(value: Any) -> float:
    if isinstance(value, bool) or not (isinstance(value, str) or hasattr(value, "__float__")):
        raise expected("a number", value)
    try:
        result = parse_number(value) if isinstance(value, str) else float(value)
    except NumberError as error:
        raise BadValue(str(error)) from None
    except (OverflowError, TypeError):
        result = math.inf
    if not math.isfinite(result):
        raise BadValue("it must be a finite number.")
    return result


def number(minimum: float, maximum: float, *, whole: bool = False) -> ValueType:
    def read(value: object) -> float:
        result = as_number(value)
        if not minimum <= result <= maximum or (whole and not result.is_integer()):
            raise expected(f"a {'whole ' * whole}number from {minimum:,} to {maximum:,}", value)
        return int(result) if whole else result

    return ValueType(read, {"type": "integer" if whole else "number", "minimum": minimum, "maximum": maximum})


def whole(minimum: int, maximum: int) -> ValueType:
    return number(minimum, maximum, whole=True)


def truth_of(value: object) -> bool | None:
    if isinstance(value, str):
        return TRUTH.get(value.strip().lower())
    return value if isinstance(value, bool) else None


def _read_flag(value: object) -> bool:
    truth = truth_of(value)
    if truth is None:
        raise expected("true or false", value)
    return truth


FLAG = ValueType(_read_flag, {"anyOf": [{"type": "boolean"}, {"enum": list(TRUTH)}]})


def list_of(item: ValueType, max_items: int = MAX_ITEMS, *, commas: bool = False) -> ValueType:
    """A list without repeats. One value is a list of one, which `commas` splits at each comma."""

    def read(value: object) -> tuple[Any, ...]:
        if commas and isinstance(value, str):
            value = [part for part in value.split(",") if part.strip()]
        elif not isinstance(value, list | tuple | set | frozenset):
            return (item.read(value),)
        if len(value) > max_items:
            raise BadValue(f"{len(value):,} entries is over the limit of {max_items:,}. Give fewer.")
        return tuple(dict.fromkeys(item.read_at(index, entry) for index, entry in enumerate(value)))

    many = {"type": "array", "items": item.schema, "maxItems": max_items}
    return ValueType(read, {"anyOf": [many, item.schema, *[{"type": "string"}] * commas]})


def mapping_of(key: ValueType, item: ValueType, max_items: int = MAX_ITEMS) -> ValueType:
    def read(value: object) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            raise expected("a mapping, with a 'name: value' for each entry", value)
        if len(value) > max_items:
            raise BadValue(f"{len(value):,} entries is over the limit of {max_items:,}. Give fewer.")
        result: dict[str, Any] = {}
        for typed_name, entry in value.items():
            checked_name = key.read_at(str(typed_name), typed_name)
            if checked_name in result:
                raise BadValue("this is a duplicate. Keep one.", str(typed_name))
            result[checked_name] = item.read_at(str(typed_name), entry)
        return result

    return ValueType(
        read, {"type": "object", "additionalProperties": item.schema, "maxProperties": max_items}
    )


def record(settings: Sequence[Setting], *, spare_prefix: str = "") -> ValueType:
    """A mapping with known keys, read into {attribute: value}. A key with no value counts as left out.

    Keys that begin with `spare_prefix` are skipped: they give YAML anchors a place to stand.
    """
    by_name = {
        fold(spelling): setting for setting in settings for spelling in (setting.name, *setting.aliases)
    }

    def read(value: object) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            raise expected(f"a mapping with keys such as '{settings[0].name}:'", value)
        result: dict[str, Any] = {}
        for key, entry in ((str(key), entry) for key, entry in value.items()):
            if spare_prefix and key.startswith(spare_prefix):
                continue
            setting = by_name.get(fold(key))
            if setting is None:
                raise UnknownKey(key, suggest(key, (setting.name for setting in settings)))
            if is_null(entry):
                continue
            if setting.target in result:
                raise BadValue(f"this is a duplicate of {setting.name!r}. Keep one.", key)
            result[setting.target] = setting.type.read_at(key, entry)
        for setting in settings:
            if setting.required and setting.target not in result:
                raise BadValue(f"{setting.name!r} is missing. Add it. {setting.help}")
        return result

    return ValueType(read, _record_schema(settings, spare_prefix))


def _record_schema(settings: Sequence[Setting], spare_prefix: str) -> dict[str, Any]:
    properties = {
        spelling: {"description": setting.help, **setting.type.schema}
        for setting in settings
        for word in (setting.name, *setting.aliases)
        for spelling in (word, word.replace("_", "-"))
    }
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    if required := [setting.name for setting in settings if setting.required]:
        schema["required"] = required
    if spare_prefix:
        schema["patternProperties"] = {f"^{spare_prefix}": {}}
    return schema


def either(read: Callable[[Any], Any], *forms: ValueType) -> ValueType:
    """A value with several forms, between which `read` chooses."""
    return ValueType(read, {"anyOf": [form.schema for form in forms]})


def spelling(mapping: Mapping[Any, object], key: str) -> str:
    """`key` as the user typed it in `mapping`."""
    return next((str(typed) for typed in mapping if fold(str(typed)) == fold(key)), key)
