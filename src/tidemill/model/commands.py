"""A job's command, filled in with one row of a sweep's table."""

from __future__ import annotations

import re
from collections.abc import Mapping

from tidemill.model.spec import JobSpec

_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")


def fill_command(spec: JobSpec, row: tuple[str, ...]) -> tuple[list[str], dict[str, str]]:
    """The argv for one row of a table, and variables to add to its environment.

    In a shell line a value travels in a variable, so that it stays one word and never runs as code.
    """
    values = dict(zip(spec.columns, row, strict=True))
    if not spec.shell:
        return [_PLACEHOLDER.sub(lambda m: values.get(m[1], m[0]), word) for word in spec.command], {}
    variables = {column: f"TIDEMILL_COLUMN_{number}" for number, column in enumerate(spec.columns)}
    line = _refer_to_variables(spec.command[0], variables) if variables else spec.command[0]
    return ["/bin/sh", "-c", line], {variables[column]: value for column, value in values.items()}


def _refer_to_variables(line: str, variables: Mapping[str, str]) -> str:
    """Replaces each {column} by a reference, quoted to suit the quotes that it stands in."""
    forms = {"": '"${%s}"', '"': "${%s}", "'": "'\"${%s}\"'"}
    quotes = [""]  # one entry for each open $( ), in which quoting starts afresh
    pieces: list[str] = []
    position = 0
    while position < len(line):
        quote, piece = quotes[-1], line[position]
        match = _PLACEHOLDER.match(line, position)
        if match and match[1] in variables:
            pieces.append(forms[quote] % variables[match[1]])
            position = match.end()
            continue
        if quote != "'" and (piece == "\\" or line.startswith("$(", position)):
            piece = line[position : position + 2]
            quotes += [""] if piece == "$(" else []
        elif piece in "'\"" and quote in ("", piece):
            quotes[-1] = "" if quote else piece
        elif piece == ")" and not quote and len(quotes) > 1:
            quotes.pop()
        pieces.append(piece)
        position += len(piece)
    return "".join(pieces)
