"""A project's default job options: [tool.tidemill] in its pyproject.toml, or its tidemill.toml."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tidemill.config.jobs.option_table import KEYS, keys_in
from tidemill.config.value_types import BadValue, Setting, ValueType, record
from tidemill.inputs.names import fold
from tidemill.inputs.text import error_at, read_text
from tidemill.inputs.toml_text import parse_toml
from tidemill.model.errors import InputError
from tidemill.model.resources import MIB

PYPROJECT = "pyproject.toml"
OWN_FILE = "tidemill.toml"
MAX_FILE_BYTES = 4 * MIB


def _refuse(_: object) -> None:
    raise BadValue("this belongs to one job, not to the project. Give it on the command line.")


_REFUSED = {name: Setting(name, ValueType(_refuse, {}), "") for name in (*KEYS, "command")}
_DEFAULTS = record(list((_REFUSED | keys_in("project")).values()))


@dataclass(frozen=True)
class ProjectDefaults:
    path: Path
    options: Mapping[str, object]  # as typed, and each one checked


def read_defaults(folder: Path) -> ProjectDefaults | None:
    found = [each for name in (OWN_FILE, PYPROJECT) if (each := _read(folder / name))]
    if len(found) > 1:
        raise InputError(f"Both {found[0].path} and [tool.tidemill] in {PYPROJECT} give defaults. Keep one.")
    return found[0] if found else None


def _read(path: Path) -> ProjectDefaults | None:
    if not path.is_file():
        return None
    # A pyproject.toml that says nothing to Tidemill cannot stop a job, whatever is wrong with it.
    if path.name == PYPROJECT and not _mentions_tidemill(path):
        return None
    # Fractions stay text, so that a variable's 3.10 does not become 3.1.
    document = parse_toml(read_text(path, MAX_FILE_BYTES), path, parse_float=str)
    table, keys = _table_in(document, path)
    if table is None:
        return None
    _respell_switches(table)
    try:
        _DEFAULTS.read(table)
    except BadValue as problem:
        raise error_at(path, None, str(BadValue(problem.message, *keys, *problem.path))) from None
    return ProjectDefaults(path, table)


def _respell_switches(table: object) -> None:
    """A variable that is written as true is "true" in the job, and not Python's "True"."""
    for key, variables in table.items() if isinstance(table, dict) else ():
        if fold(key) == "env" and isinstance(variables, dict):
            variables.update({n: str(v).lower() for n, v in variables.items() if isinstance(v, bool)})


def _mentions_tidemill(path: Path) -> bool:
    try:
        with open(path, "rb") as file:
            return b"tidemill" in file.read(MAX_FILE_BYTES).replace(b"\0", b"").lower()  # in UTF-16 too
    except OSError:
        return True  # reading it will name the cause


def _table_in(document: dict[str, Any], path: Path) -> tuple[Any, tuple[str, ...]]:
    """The options, and the keys that lead to them. tidemill.toml may have pyproject.toml's heading."""
    tools = document.get("tool")
    headed = {
        (*above, key): table
        for above, tables in (((), document), (("tool",), tools if isinstance(tools, dict) else {}))
        for key, table in tables.items()
        if fold(key) == "tidemill"
    }
    if path.name == OWN_FILE and not headed:
        return document, ()
    if len(headed) > 1 or (path.name == OWN_FILE and len(document) > 1):
        raise error_at(path, None, "options stand in more than one place. Put them all under one heading.")
    return next(((table, keys) for keys, table in headed.items()), (None, ()))
