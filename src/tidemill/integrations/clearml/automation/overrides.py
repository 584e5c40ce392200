"""Tells Tidemill's own methods from those that a script has put in their place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

_F = TypeVar("_F", bound=Callable[..., Any])
_BUILT_IN: set[object] = set()


def built_in(method: _F) -> _F:
    _BUILT_IN.add(method)
    return method


def overridden(instance: object, *names: str) -> list[str]:
    """Those of these methods that its class, or the instance itself, has defined anew."""
    methods = {name: getattr(instance, name) for name in names if hasattr(instance, name)}
    return [name for name, method in methods.items() if getattr(method, "__func__", None) not in _BUILT_IN]
