"""Reads TOML."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from tidemill.inputs.text import FilePath, error_at


def parse_toml(text: str, source: FilePath, parse_float: Callable[[str], Any] = float) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        return tomllib.loads(text, parse_float=parse_float)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        cure = 'Text needs straight quotes, as in key = "text", and a key may stand only once.'
        raise error_at(source, None, f"this is not valid TOML: {error}. {cure}") from None
