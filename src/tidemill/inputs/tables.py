"""Reads a table as people and spreadsheets save it: --each rows, traces and price lists."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from tidemill.inputs.names import closest, listing, shown
from tidemill.inputs.numbers import NumberError, decimal_mark, parse_number
from tidemill.inputs.table_layout import TableLayout, find_layout, header_key, split_rows
from tidemill.inputs.text import FilePath, error_at
from tidemill.model.errors import InputError

MAX_ROWS = 1_000_000
MAX_CELLS = 10_000_000
_COMMENT_OR_TOTAL = re.compile(r"#(?![A-Z/0]+[!?]?$)|\s*(?i:(grand )?totals?|sum):?\s*$")
_UNITS = re.compile(r"(?:[\s$%/()\[\]-]|\b(?:s|sec|seconds|h|hour|[mg]i?b|usd|count)\b)+", re.IGNORECASE)
_NO_NUMBER = frozenset({"", "-", "n/a", "na", "#n/a", "null", "none", "\u2013", "\u2014"})


@dataclass(frozen=True)
class Column:
    name: str
    numeric: bool = False
    required: bool = True  # the header must have it
    aliases: tuple[str, ...] = ()
    minimum: float = -math.inf
    maximum: float = math.inf
    whole: bool = False
    blank_ok: bool = True


@dataclass(frozen=True)
class Table:
    source: FilePath
    columns: tuple[str, ...]
    rows: list[tuple[Any, ...]]
    lines: list[int]  # of each row

    def error(self, row_index: int, message: str) -> InputError:
        return error_at(self.source, self.lines[row_index], message)


def parse_table(
    text: str,
    source: FilePath,
    columns: Sequence[Column] | None = None,
    *,
    likely_names: Collection[str] = (),
    max_rows: int = MAX_ROWS,
    max_cells: int = MAX_CELLS,
) -> Table:
    """With `columns`, a row has just those, in that order: a float, trimmed text, or None for a blank.

    Without, it has every named column as the text that was typed, and `likely_names` help to find the header.
    """
    wanted = [name for column in columns or () for name in (column.name, *column.aliases)]
    layout = find_layout(text, source, wanted or likely_names)
    if columns is None:
        if layout.other_header_line:
            raise error_at(
                source,
                layout.other_header_line,
                f"the header may be this line or line {layout.header_line}. If this is a title, remove it. "
                f"If it is the header, quote each value that holds {shown(layout.separator)}.",
            )
        places = [place for place, name in enumerate(layout.header) if name]
        cells, lines = _cells(
            text, source, layout, places, min(max_rows, max_cells // len(places)), typed=False
        )
        if layout.padded:
            cells = [[cell.rstrip(" ") for cell in column] for column in cells]
        return Table(source, tuple(filter(None, layout.header)), list(zip(*cells, strict=True)), lines)
    found = {column: place for column in columns if (place := _place(column, layout, source)) is not None}
    most_rows = min(max_rows, max_cells // len(columns))
    cells, lines = _cells(text, source, layout, list(found.values()), most_rows, typed=True)
    texts = dict(zip(found, cells, strict=True))
    converter = _CellConverter(source, lines, layout, [texts[column] for column in texts if column.numeric])
    values = [converter.convert(c, texts.pop(c)) if c in texts else [None] * len(lines) for c in columns]
    return Table(source, tuple(column.name for column in columns), list(zip(*values, strict=True)), lines)


def _place(column: Column, layout: TableLayout, source: FilePath) -> int | None:
    for name in (column.name, *column.aliases):
        places = [place for place, typed in enumerate(layout.header) if header_key(typed) == header_key(name)]
        if len(places) > 1:
            raise error_at(source, layout.header_line, f"the column {name!r} is a duplicate. Remove one.")
        if places:
            return places[0]
    if not column.required:
        return None
    near = closest(column.name, layout.header)
    cure = f"Is {shown(near)} meant to be it?" if near else "Add it."
    message = f"the column {column.name!r} is missing from the header ({listing(layout.header)}). {cure}"
    raise error_at(source, layout.header_line, message)


def _cells(
    text: str, source: FilePath, layout: TableLayout, places: list[int], max_rows: int, *, typed: bool
) -> tuple[list[list[str]], list[int]]:
    """The text at each of `places`, column by column, and each row's line."""
    width = len(layout.header)
    columns: list[list[str]] = [[] for _ in places]
    keep = [(column.append, place) for column, place in zip(columns, places, strict=True)]
    shared: dict[str, str] = {}  # most cells repeat, and one copy of each saves most of the memory
    lines: list[int] = []
    for line, cells in split_rows(text, source, layout):
        if typed and _is_annotation(cells, is_first=not lines):
            continue
        if len(cells) < width:
            if not typed or len(cells) == 1:
                message = (
                    f"the row has {len(cells)} of the header's {width} values. Complete it, or remove it."
                )
                raise error_at(source, line, message)
            cells += [""] * (width - len(cells))
        if len(lines) == max_rows:
            raise error_at(
                source, line, f"there are more rows than the limit of {max_rows:,}. Split the file."
            )
        lines.append(line)
        for append, place in keep:
            append(shared.setdefault(cells[place], cells[place]))
    return columns, lines


def _is_annotation(cells: list[str], *, is_first: bool) -> bool:
    """A comment, a spreadsheet's totals, or the units below the header."""
    return bool(_COMMENT_OR_TOTAL.match(cells[0])) or (is_first and bool(_UNITS.fullmatch(" ".join(cells))))


def _only_mark(cells: Collection[str]) -> str | None:
    marks = {decimal_mark(cell) for cell in cells} - {None}
    return marks.pop() if len(marks) == 1 else None


class _CellConverter:
    """Reads a number such as 1,500 by the others in its column, or else by those in the whole table."""

    def __init__(
        self, source: FilePath, lines: list[int], layout: TableLayout, numeric: list[list[str]]
    ) -> None:
        self._source = source
        self._lines = lines
        self._table_mark = _only_mark({cell for cells in numeric for cell in cells})
        # Semicolons come from places where a point groups thousands.
        self._trust_point = layout.separator != ";"

    def convert(self, column: Column, cells: list[str]) -> list[Any]:
        values: dict[str, Any] = dict.fromkeys(cells)
        mark = (_only_mark(values) or self._table_mark) if column.numeric else None
        for cell in values:
            try:
                values[cell] = self._number(column, cell, mark) if column.numeric else cell.strip() or None
                if values[cell] is None and not column.blank_ok:
                    raise NumberError("it has no value. Fill it in.")
            except NumberError as error:
                raise error_at(
                    self._source, self._lines[cells.index(cell)], f"{column.name}: {error}"
                ) from None
        return [values[cell] for cell in cells]

    def _number(self, column: Column, cell: str, mark: str | None) -> float | None:
        if cell.strip().lower() in _NO_NUMBER:
            return None
        number = parse_number(cell, mark, trust_point=self._trust_point)
        if number < column.minimum:
            cause = "negative" if number < 0 else "too small"
            raise NumberError(f"{shown(cell)} is {cause}. Give at least {column.minimum:g}.")
        if number > column.maximum:
            raise NumberError(f"{shown(cell)} is too large. Give at most {column.maximum:g}.")
        if column.whole and not number.is_integer():
            raise NumberError(f"{shown(cell)} is a fraction. Give a whole number.")
        return number
