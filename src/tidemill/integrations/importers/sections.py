"""Walks another tool's YAML file, and remembers which keys were never asked for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from tidemill.config.value_types import BadValue, ValueType, spelling
from tidemill.inputs.scalars import is_null
from tidemill.inputs.yaml_text import Document
from tidemill.model.errors import InputError

ANYTHING = ValueType(lambda value: value, {})


def is_blank(value: object) -> bool:
    return is_null(value) or value in ("", [], {})


class Section:
    """A mapping in the file. A blank value, such as these tools' wizards write, counts as left out."""

    def __init__(self, document: Document, data: object, path: tuple[str, ...] = ()) -> None:
        self._document = document
        self._path = path
        if not is_blank(data) and not isinstance(data, Mapping):
            raise self.error("expected a mapping, with a 'name: value' for each entry.")
        self.data: dict[str, Any] = data if isinstance(data, dict) else {}
        self._taken: set[str] = set()
        self._children: list[Section] = []

    def has(self, key: str) -> bool:
        return not is_blank(self.data.get(self._spelt(key)))

    def take(self, key: str, value_type: ValueType = ANYTHING, default: Any = None) -> Any:
        key = self._spelt(key)
        self._taken.add(key)
        try:
            return value_type.read(self.data[key]) if self.has(key) else default
        except BadValue as problem:
            raise self.error(problem.message, key, *problem.path) from None

    def child(self, key: str) -> Section:
        self._children.append(Section(self._document, self.take(key), (*self._path, self._spelt(key))))
        return self._children[-1]

    def children(self) -> Iterator[tuple[str, Section]]:
        return ((key, self.child(key)) for key in self.data)

    def skip(self, *keys: str) -> None:
        self._taken.update(map(self._spelt, keys))

    def place(self, *keys: str) -> str:
        return ".".join((*self._path, *keys))

    def error(self, message: str, *keys: str | int) -> InputError:
        path = (*self._path, *keys)
        return self._document.error(path, str(BadValue(message, *path)))

    def leftovers(self) -> list[str]:
        own = [self.place(key) for key in self.data if key not in self._taken and self.has(key)]
        return own + [place for child in self._children for place in child.leftovers()]

    def _spelt(self, key: str) -> str:
        return key if key in self.data else spelling(self.data, key)
