"""Reads a dotenv file. Its values are secrets, so no message shows any of its text."""

from __future__ import annotations

import io
import os
import re
from collections import ChainMap
from collections.abc import Mapping

from dotenv.parser import Binding, parse_stream
from dotenv.variables import Variable, parse_variables

from tidemill.config import limits
from tidemill.config.jobs.syntaxes import ARGUMENT, VARIABLE
from tidemill.config.value_types import MAX_ITEMS, BadValue
from tidemill.inputs.text import CodePage, FilePath, error_at, read_text

_SINGLE_QUOTED = re.compile(r"[^=]*=\s*'")
_CURLY_QUOTED = re.compile(r"[^=]*=\s*[\u2018\u201c\u201e].*[\u2019\u201d\u201c]\s*")


def read_dotenv(path: FilePath) -> dict[str, str]:
    """Where a name is given twice, the later line wins, as it does in a shell."""
    values: dict[str, str] = {}
    content = read_text(path, limits.MAX_COMMAND_BYTES, code_page=CodePage.REFUSE)
    for binding in parse_stream(io.StringIO(content)):
        try:
            if binding.error:
                raise BadValue("this is not of the form NAME=VALUE, or a quote is left open. Correct it.")
            if binding.key is not None:
                name = VARIABLE.read(binding.key)
                values[name] = ARGUMENT.read(_value(binding, ChainMap(values, os.environ)))
            if len(values) > MAX_ITEMS:
                raise BadValue(f"there are more variables than the limit of {MAX_ITEMS:,}. Give fewer.")
        except BadValue as problem:
            text = binding.original.string
            blank_lines = text.count("\n", 0, len(text) - len(text.lstrip()))
            raise error_at(path, binding.original.line + blank_lines, problem.message) from None
    return values


def _value(binding: Binding, known: Mapping[str, str]) -> str:
    if binding.value is None:
        if binding.key is None or binding.key not in known:
            raise BadValue("there is no '=', and no variable of that name is set here. Write NAME=VALUE.")
        return known[binding.key]
    if _CURLY_QUOTED.fullmatch(binding.original.string):
        raise BadValue("the value stands in curly quotes. Use straight ones.")
    if _SINGLE_QUOTED.match(binding.original.string):
        return binding.value
    parts = list(parse_variables(binding.value))
    if any(isinstance(part, Variable) and part.default is None and part.name not in known for part in parts):
        raise BadValue(
            "a ${...} names a variable that is not set. Set it, or put the value in single quotes."
        )
    return "".join(part.resolve(known) for part in parts)
