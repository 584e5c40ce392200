"""The rows of a sweep, from a table or from a list of mappings."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from tidemill.config import limits
from tidemill.config.value_types import BadValue, as_text, expected
from tidemill.inputs.names import closest, fold, listing, shown
from tidemill.inputs.tables import parse_table
from tidemill.inputs.text import CodePage, read_text
from tidemill.model.errors import InputError
from tidemill.model.spec import MAX_ARRAY_SIZE

Rows = tuple[tuple[str, ...], ...]
_PLACEHOLDER = re.compile(r"(\$?)\{([^{}]+)\}")
_LONE_PLACEHOLDER = re.compile(r"(?:[\w.-]+=)?\{(\w+)\}")


def read_each(value: object, command: Sequence[str], folder: Path) -> tuple[tuple[str, ...], Rows]:
    """The columns, spelt as the command spells them, and the rows."""
    found = [match for word in command for match in _PLACEHOLDER.finditer(word)]
    used = list(dict.fromkeys(match[2] for match in found if not match[1]))  # ${NAME} is the shell's
    if isinstance(value, str | os.PathLike):
        columns, rows = _from_file(folder / os.path.expanduser(value), used)
    elif isinstance(value, list | tuple):
        columns, rows = _from_mappings(value)
    else:
        raise expected("a table's path, or a list of mappings", value)
    if not rows:
        raise BadValue(f"there is no row below the header ({listing(columns)}). Add one for each member.")
    columns = _spelt_as_used(columns, used)
    _refuse_typos(columns, used, command)
    return columns, rows


def _from_file(path: Path, used: Sequence[str]) -> tuple[tuple[str, ...], Rows]:
    try:
        text = read_text(path, limits.MAX_EACH_BYTES, code_page=CodePage.WARN)
        table = parse_table(
            text, path, likely_names=used, max_rows=MAX_ARRAY_SIZE, max_cells=limits.MAX_EACH_CELLS
        )
    except InputError as error:
        raise BadValue(str(error)) from None
    return table.columns, tuple(table.rows)


def _from_mappings(entries: Sequence[object]) -> tuple[tuple[str, ...], Rows]:
    if len(entries) > MAX_ARRAY_SIZE:
        raise BadValue(f"there are more rows than the limit of {MAX_ARRAY_SIZE:,}. Split them.")
    keys = list(entries[0]) if entries and isinstance(entries[0], Mapping) else []
    rows = []
    for index, entry in enumerate(entries):
        if not isinstance(entry, Mapping) or not keys or entry.keys() != set(keys):
            raise BadValue("every row must be a mapping, with the same keys as the first.", index)
        cells = ["" if entry[key] is None else entry[key] for key in keys]
        rows.append(tuple(str(cell) if isinstance(cell, bool) else as_text(cell) for cell in cells))
    return tuple(map(as_text, keys)), tuple(rows)


def _spelt_as_used(columns: tuple[str, ...], used: Sequence[str]) -> tuple[str, ...]:
    names = list(columns)
    for placeholder in used:
        if placeholder in names:
            continue
        alike = [column for column in names if fold(column) == fold(placeholder)]
        if len(alike) > 1 or (alike and alike[0] in used):
            raise BadValue(
                f"{{{placeholder}}} is ambiguous beside {listing(alike)}. Spell it as the header does."
            )
        if alike:
            names[names.index(alike[0])] = placeholder
    return tuple(names)


def _refuse_typos(names: Sequence[str], used: Sequence[str], command: Sequence[str]) -> None:
    """Braces also stand in awk, JSON and Python, so only a likely typo is refused."""
    unused = [name for name in names if name not in used]
    lone = {match[1] for word in command if (match := _LONE_PLACEHOLDER.fullmatch(word))} - {"print"}
    for stray in (word for word in used if word not in names and word.isidentifier()):
        if near := closest(stray, unused):
            raise BadValue(f"there is no column {shown(stray)}. Did you mean {{{near}}}?")
        if stray in lone or len(unused) == len(names):
            raise BadValue(f"there is no column {shown(stray)}. The header has: {listing(names)}.")
