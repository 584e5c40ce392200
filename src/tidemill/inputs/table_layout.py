"""Finds the separator and the header of a table, and splits the rest into rows of text."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from tidemill.inputs.names import fold, shown
from tidemill.inputs.text import FilePath, error_at
from tidemill.model.resources import MIB

SEPARATORS = ",;\t|"
MAX_LINE_CHARS = MIB
MAX_COLUMNS = 1000
MAX_LINES = 2_500_000  # with blank ones, of which a spreadsheet may save a million
# The header is looked for in this many rows that are not blank, within this many lines.
SAMPLE_ROWS = 60
SAMPLE_LINES = 10_000
_NO_SEPARATOR = "\ud800"  # no decoded text holds it
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_CONTENT = re.compile(r'[^\s,;|"]')


class _Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())


@dataclass(frozen=True)
class TableLayout:
    separator: str
    header_line: int
    header: tuple[str, ...]  # trimmed; a column without a name has an empty one
    padded: bool  # spaces stand beside the separators, for the eye
    other_header_line: int | None  # a skipped line that may be the true header, with the rows below it


def header_key(name: str) -> str:
    return fold(name.strip().removeprefix("#"))


def find_layout(text: str, source: FilePath, wanted: Collection[str]) -> TableLayout:
    """The header is the row with most of the `wanted` names; failing that, the first as wide as the rest."""
    if text.count("\n") > MAX_LINES:
        raise error_at(source, None, f"there are more lines than the limit of {MAX_LINES:,}. Split the file.")
    if not _CONTENT.search(text):
        raise error_at(source, None, "the file is empty. It needs a header, and a row for each entry.")
    if _JSON_START.match(text):
        raise error_at(source, None, "the file is JSON, not a table. Save it as CSV, with a header.")
    hint = _EXCEL_HINT.match(text)
    keys = {header_key(name) for name in wanted}
    candidates = []
    for separator in hint[1] if hint else SEPARATORS:
        if rows := _sample(text, source, separator, first_line=2 if hint else 1):
            candidates.append((*_best_header(rows, keys), separator))
    if not candidates:
        raise error_at(source, None, "no header can be found. Put it first, and close every quote.")
    (matches, *_), row, above, separator = max(candidates, key=lambda candidate: candidate[0])
    if len(row.cells) == 1 and not hint:
        separator = _NO_SEPARATOR  # each line is one value, whatever it holds
    names = [cell.strip() for cell in row.cells]
    while not names[-1]:
        names.pop()
    _check_header(names, source, row.line)
    padded = len(names) > 1 and _is_padded(text, source, row.line, separator)
    others = (one.line for one in above if not matches or _matches(one, keys) == matches)
    return TableLayout(separator, row.line, tuple(names), padded, next(others, None))


def split_rows(text: str, source: FilePath, layout: TableLayout) -> Iterator[tuple[int, list[str]]]:
    """Each row below the header with its line, but for blank ones and repeats of the header."""
    lines = islice(_lines(text, source), layout.header_line - 1, None)
    reader = csv.reader(lines, delimiter=layout.separator, skipinitialspace=layout.padded, strict=True)
    header, width = list(layout.header), len(layout.header)
    line = layout.header_line
    try:
        next(reader)
        line = layout.header_line + reader.line_num
        for cells in reader:
            if len(cells) > width:
                if "".join(cells[width:]).strip():
                    raise error_at(source, line, _too_wide(len(cells), layout))
                del cells[width:]
            is_quoted_blank = cells == [""] and layout.separator == _NO_SEPARATOR
            if (width == 1 or cells != header) and ("".join(cells).strip() or is_quoted_blank):
                yield line, cells
            line = layout.header_line + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            cause = (
                f"a value is over the limit of {csv.field_size_limit():,} characters, or its quote is open."
            )
        else:
            cause = 'a quote is not closed where its value ends. Inside quotes, write a quote as "".'
        raise error_at(source, line, cause) from None


def _too_wide(count: int, layout: TableLayout) -> str:
    example = ", such as a decimal comma" if layout.separator == "," else ""
    return (
        f"the row has {count} values, but the header on line {layout.header_line} has {len(layout.header)}. "
        f"Quote any value that holds {shown(layout.separator)}{example}."
    )


def _lines(text: str, source: FilePath) -> Iterator[str]:
    start = 0
    while start < len(text):
        end = text.find("\n", start) + 1 or len(text)
        if end - start > MAX_LINE_CHARS:
            limit = f"the line is over the limit of {MAX_LINE_CHARS:,} characters. Shorten it."
            raise error_at(source, text.count("\n", 0, start) + 1, limit)
        yield text[start:end]
        start = end


def _sample(text: str, source: FilePath, separator: str, first_line: int) -> list[_Row]:
    reader = csv.reader(
        islice(_lines(text, source), first_line - 1, SAMPLE_LINES), delimiter=separator, skipinitialspace=True
    )
    rows: list[_Row] = []
    line = first_line
    try:
        for cells in reader:
            if _CONTENT.search("".join(cells)):
                rows.append(_Row(line, cells[: MAX_COLUMNS + 1]))
            if len(rows) == SAMPLE_ROWS:
                break
            line = first_line + reader.line_num
    except csv.Error:
        pass  # with the wrong separator anything may go wrong; with the right one, split_rows reports it
    return rows


def _best_header(rows: list[_Row], keys: set[str]) -> tuple[tuple[float, ...], _Row, list[_Row]]:
    """A score by which separators are compared, the likeliest header, and the rows above it."""
    matches = [_matches(row, keys) for row in rows]
    most = max(matches)
    if most:
        index = matches.index(most)
        if rows[index].filled == 1:  # perhaps a title that happens to be a column's name
            index = next((i for i, row in enumerate(rows) if matches[i] == most and row.filled > 1), index)
    else:
        usual = Counter(row.filled for row in rows).most_common(1)[0][0]
        index = next(i for i, row in enumerate(rows) if row.filled >= usual)
    header, below = rows[index], rows[index + 1 :]
    regular = sum(len(row.cells) == len(header.cells) for row in below) / len(below) if below else 1.0
    return (most, header.filled > 1, regular, header.filled, -index), header, rows[:index]


def _matches(row: _Row, keys: set[str]) -> int:
    return len(keys.intersection(map(header_key, row.cells)))


def _is_padded(text: str, source: FilePath, header_line: int, separator: str) -> bool:
    header = next(islice(_lines(text, source), header_line - 1, None))
    return header.count(separator + " ") >= header.rstrip(separator + "\n").count(separator)


def _check_header(names: list[str], source: FilePath, line: int) -> None:
    if len(names) > MAX_COLUMNS:
        raise error_at(source, line, f"there are more columns than the limit of {MAX_COLUMNS}. Remove some.")
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise error_at(source, line, f"the column {shown(name)} is a duplicate. Rename one.")
