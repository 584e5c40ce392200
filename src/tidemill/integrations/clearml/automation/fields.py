"""ClearML's settings and drivers are attrs classes, and scripts add fields to them with attrs."""

from __future__ import annotations

import copy
import dataclasses
import importlib
import inspect
import sys
from typing import Any


class _AttrsFields:
    """Describes a dataclass's fields to attrs, which asks each base class for them."""

    def __get__(self, instance: object, owner: type[Any]) -> Any:
        if "attr" not in sys.modules or not dataclasses.is_dataclass(owner):
            raise AttributeError("__attrs_attrs__")
        attr, fields = importlib.import_module("attr"), {}
        for field in dataclasses.fields(owner):
            default = attr.NOTHING if field.default is dataclasses.MISSING else field.default
            fields[field.name] = attr.ib(default=default, repr=field.repr)
        return attr.fields(attr.make_class(owner.__name__, fields))


class Fields:
    """The base of a dataclass that either attrs or dataclasses can extend."""

    __attrs_attrs__ = _AttrsFields()

    def __post_init__(self) -> None:
        self.__attrs_post_init__()

    def __attrs_post_init__(self) -> None:
        pass

    def as_dict(self) -> dict[str, Any]:
        return {name: copy.deepcopy(getattr(self, name)) for name in field_names(type(self))}


def field_names(kind: type[Any]) -> list[str]:
    return list(inspect.signature(kind).parameters)
