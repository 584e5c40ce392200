"""Printing: results go to stdout, progress to stderr, and nobody's text can steer the terminal."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

import click

from tidemill.common import notices

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

_GAP = "  "
_NARROWEST_CUT = 8
DEFAULT_COLUMNS = 80
_COLOURS = {"succeeded": "green", "failed": "red", "running": "cyan", "cancelled": "yellow"}
_UNSAFE_CATEGORIES = {"Cc", "Cf", "Cs", "Zl", "Zp"}


def printable(text: str) -> str:
    """`text` on one line, with control and direction characters written as escapes."""
    if text.isprintable():
        return text
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in _UNSAFE_CATEGORIES else char for char in text
    )


def printable_lines(text: str) -> str:
    return "\n".join(printable(line.expandtabs(4)) for line in text.split("\n"))


def say(text: str = "") -> None:
    """Prints a result."""
    print(printable_lines(text))


def note(text: str) -> None:
    """Prints progress, a warning or an error. A closed stderr does not stop the command."""
    with suppress(OSError):
        sys.stderr.write(f"{notices.PREFIX}{printable_lines(text)}\n")
        sys.stderr.flush()


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def print_json(value: Any, *, on_one_line: bool = False) -> None:
    """Prints plain data and dataclasses."""
    print(json.dumps(value, indent=None if on_one_line else 2, default=_fields), flush=True)


def print_json_list(items: Iterable[Any]) -> None:
    """Prints a list of any length as it comes, an item a line."""
    opening = "[\n"
    for item in items:
        sys.stdout.write(f"{opening}  {json.dumps(item)}")
        opening = ",\n"
    print("[]" if opening == "[\n" else "\n]")


def print_table(
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
    *,
    right: Collection[str] = (),
    cut: Collection[str] = (),
) -> None:
    """`right` names the columns of numbers, and `cut` those that may be shortened to fit a terminal."""
    lines = [list(header), *([_cell(value) for value in row] for row in rows)]
    widths = [max(_width(line[column]) for line in lines) for column in range(len(header))]
    if sys.stdout.isatty():
        _narrow(widths, [column for column, title in enumerate(header) if title in cut])
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    for line in lines:
        cells = []
        for title, text, width in zip(header, line, widths, strict=True):
            text = _shorten(text, width)
            padding = " " * (width - _width(text))
            if coloured and line is lines[0]:
                text = click.style(text, bold=True)
            elif coloured and title == "STATE" and text in _COLOURS:
                text = click.style(text, fg=_COLOURS[text])
            cells.append(padding + text if title in right else text + padding)
        print(_GAP.join(cells).rstrip())


def print_fields(fields: Sequence[tuple[str, object]]) -> None:
    """Prints a label and its value on each line, leaving out those with no value."""
    shown = [(label, str(value)) for label, value in fields if value not in (None, "")]
    width = max((len(label) for label, _ in shown), default=0)
    for label, value in shown:
        print(label.ljust(width) + _GAP + printable_lines(value).replace("\n", "\n" + " " * width + _GAP))


def _cell(value: object) -> str:
    return "-" if value is None or value == "" else printable(str(value))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text if not unicodedata.combining(c))


def _shorten(text: str, width: int) -> str:
    if _width(text) <= width:
        return text
    text = text[:width]
    while _width(text) >= width:
        text = text[:-1]
    return text + "…"


def _narrow(widths: list[int], columns: list[int]) -> None:
    """Caps `columns` at the greatest width with which the table fits the terminal."""
    terminal_columns = os.get_terminal_size(sys.stdout.fileno()).columns or DEFAULT_COLUMNS
    room = terminal_columns - len(_GAP) * (len(widths) - 1)
    for cap in range(room, _NARROWEST_CUT - 1, -1):
        if sum(widths) <= room:
            return
        for column in columns:
            widths[column] = min(widths[column], cap)
