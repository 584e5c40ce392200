"""Asks /bin/sh how it quotes a place in a line that the grammar cannot read.

A syntax error is put at that place, and `sh -n`, which runs nothing, says whether it saw one.
"""

from __future__ import annotations

import functools
import re
import subprocess
from itertools import accumulate

from tidemill.inputs.shell_commands import runs_file, runs_its_input, scripts_among

MAX_PROBED_CHARS = 20_000
MAX_PROBED_PLACES = 50
PROBE_TIMEOUT_S = 5
_SYNTAX_ERROR = "$(;;)"
_WORDS_OF_A_SHELL_COMMAND = 12
# After these, a word may be a name, a number or a delimiter, or shells may differ on where a quote ends.
_AMBIGUOUS = re.compile(
    r"<<-?[ \t]*[^\s;&|]*\Z|\$\{[^}]*\Z|\$'|\$\[|\[\[|\b(let|declare|typeset)\s|\blocal\s+-"
)
_REDIRECTION = re.compile(r"\d*[<>]+[-&]?[ \t]*([^\s;&|()]+)")
_END_OF_A_PATTERN = re.compile(r"[^\s;]*\)")


class SyntaxProbes:
    def __init__(self, line: str) -> None:
        self._line = line
        self._places_left = MAX_PROBED_PLACES

    def expands(self, start: int, end: int) -> bool:
        """Whether the shell is certain to expand a variable there, as text."""
        return self._reports(_SYNTAX_ERROR, start, end)

    def is_in_single_quotes(self, start: int, end: int) -> bool:
        """For a place where it does not expand one."""
        return self._reports(f"'{_SYNTAX_ERROR}'", start, end)

    def _reports(self, error: str, start: int, end: int) -> bool:
        before = self._line[:start]
        if not self._places_left or not self._can_probe:
            return False
        if _AMBIGUOUS.search(before) or _is_in_arithmetic(before):
            return False
        if "case" in before and _END_OF_A_PATTERN.match(self._line, end):  # bash mismatches an empty value
            return False
        self._places_left -= 1
        return _check(before + error + self._line[end:]) > 0

    @functools.cached_property
    def _can_probe(self) -> bool:
        line = self._line
        return len(line) <= MAX_PROBED_CHARS and not _may_start_a_shell(line) and _check(line) == 0


def _check(line: str) -> int:
    """Above 0 for a syntax error, and below it for no answer."""
    try:
        command = ["/bin/sh", "-n", "-c", "--", line]
        return subprocess.run(
            command, input=b"", capture_output=True, env={}, timeout=PROBE_TIMEOUT_S
        ).returncode
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return -1


def _is_in_arithmetic(before: str) -> bool:
    return any(
        all(accumulate({"(": 1, ")": -1}.get(char, 0) for char in before[opening.start() :]))
        for opening in re.finditer(r"\(\(", before)
    )


def _may_start_a_shell(line: str) -> bool:
    """With no tree, any word is taken for the start of a command."""
    text = re.sub(r"\$\{?(SHELL|BASH)\b\}?", "sh", re.sub(r"""\\\n|['"\\]""", "", line))
    written = set(_REDIRECTION.findall(text)[:MAX_PROBED_PLACES]) if "<<" in text else set()
    for piece in re.split(r"[;&|()`\n]", _REDIRECTION.sub(" ", text)):
        words = piece.split()
        for index, word in enumerate(words):
            command = words[index : index + _WORDS_OF_A_SHELL_COMMAND]
            if any(scripts_among(command)) or (runs_its_input(command) and not (index and word == ".")):
                return True
            if any(runs_file(command, path) for path in written):
                return True
    return False
