"""Fills a sweep's command with one row, so that each value arrives as typed and never runs as code.

In a shell line a value travels in a variable wherever the shell expands one. Elsewhere, as in a quoted
here-document or the script of `sh -c`, it is put in as text, and so must mean nothing to a shell there.
"""

from __future__ import annotations

import functools
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tidemill.config.value_types import BadValue
from tidemill.inputs.names import shown
from tidemill.inputs.shell import Position, Quoting, ShellAnalysis
from tidemill.model.errors import InputError
from tidemill.model.spec import JobSpec

MAX_PLACEHOLDERS_IN_SCRIPTS = 1000
_CACHED_COMMANDS = 256
_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_REFERENCES = {
    Quoting.UNQUOTED: '"${%s}"',
    Quoting.COMMAND: '"${%s}"',
    Quoting.COMMENT: '"${%s}"',
    Quoting.DOUBLE_QUOTES: "${%s}",
    Quoting.HERE_DOCUMENT: "${%s}",
    Quoting.SINGLE_QUOTES: "'\"${%s}\"'",
    Quoting.EXPANDING: '${TIDEMILL_COLUMN_0+"${%s}"}',  # one word, both outside quotes and in them
}
_LITERAL = (Quoting.SINGLE_QUOTES, Quoting.DOLLAR_QUOTES, Quoting.QUOTED_HERE_DOCUMENT, Quoting.COMMENT)
_PLAIN = r"\w@%+=:,./^\x80-\U0010ffff-"
_PLAIN_WORDS = "letters, digits and @%+=:,./^-_"
# For text that is put into a script: where it then stands, what it may be, and that in words.
_ALLOWED = {
    Quoting.UNQUOTED: ("outside quotes", rf"(?!#)[#{_PLAIN}]*", f"only {_PLAIN_WORDS}"),
    Quoting.COMMAND: ("as a command", r".*", ""),
    Quoting.DOUBLE_QUOTES: ("in double quotes", r'[^"$`\\]*', 'no ", $, ` or \\'),
    Quoting.SINGLE_QUOTES: ("in single quotes", r"[^']*", "no '"),
    Quoting.DOLLAR_QUOTES: ("in $'…'", rf"[ {_PLAIN}]*", f"only spaces, {_PLAIN_WORDS}"),
    Quoting.HERE_DOCUMENT: ("in a here-document", r"(?!\t)[^$`\\\n]*", "no $, `, \\ or line break"),
    Quoting.QUOTED_HERE_DOCUMENT: (
        "in a quoted here-document",
        rf"[ {_PLAIN}]*",
        f"only spaces, {_PLAIN_WORDS}",
    ),
    Quoting.COMMENT: ("in a comment", r"[^\n]*", "no line break"),
    Quoting.ARITHMETIC: (
        "in arithmetic",
        r"[-+]?(0|[1-9][0-9]{0,17})",
        "only a whole number, with no leading 0",
    ),
    Quoting.NAME: ("in a variable's name or an index", r"[A-Za-z0-9_]+", "only letters, digits and _"),
    Quoting.UNKNOWN: ("where its quoting is not certain", rf"[{_PLAIN}]+", f"only {_PLAIN_WORDS}"),
}
_ALLOWED_IN_A_NESTED_DOCUMENT = ("in a quoted here-document", r"(?!\t)[^\n]*", "no line break")
# Such as [1,2] or a!: nobody means these as shell syntax, so they are quoted rather than refused.
_QUOTABLE = re.compile(rf"(?![#~])(?!.*[=:]~)[][!?#~{_PLAIN}]+")
_ONE_LINE = re.compile(r"[^\n]*")
_DEFAULT_OF_A_VARIABLE = re.compile(r"\$\{\w+:?[-=+]")
_NEIGHBOUR_CHARS = 300


@dataclass(frozen=True)
class _Rule:
    allows: Callable[[str], object]
    why: str  # follows the placeholder's name


@dataclass(frozen=True)
class _Placeholder:
    column: int
    reference: str = ""  # what stands for it in a shell line; empty for the value itself
    variable: str = ""  # the one that the reference names
    rules: tuple[_Rule, ...] = ()  # for the line's own shell
    inner_rules: tuple[_Rule, ...] = ()  # for the shells that the command starts
    quotable: re.Pattern[str] | None = None  # the values that are quoted for such a shell

    def text(self, row: Sequence[str]) -> str:
        value = row[self.column]
        return shlex.quote(value) if self.is_quoted(value) else value

    def is_quoted(self, value: str) -> bool:
        if self.quotable is None or (value and re.fullmatch(_ALLOWED[Quoting.UNQUOTED][1], value)):
            return False
        return self.quotable.fullmatch(value) is not None


_Word = tuple[str | _Placeholder, ...]


def check_sweep(spec: JobSpec, rows: Sequence[Sequence[str]]) -> None:
    """Raises BadValue unless every value will arrive as typed."""
    words = _template(spec)
    placeholders = list(_placeholders(words))
    _refuse_placeholders_in_env(spec, {spec.columns[one.column] for one in placeholders})
    rules = {
        (one.column, one.quotable, rule.why): (one, rule)
        for one in placeholders
        for rule in (*one.rules, *one.inner_rules)
    }
    for (column, *_), (one, rule) in rules.items():
        for value in dict.fromkeys(row[column] for row in rows):
            if not rule.allows(value) and not one.is_quoted(value):
                index = next(index for index, row in enumerate(rows) if row[column] == value)
                raise _refusal(spec, column, value, rule, f" of member {index}")


def fill_command(spec: JobSpec, row: tuple[str, ...]) -> tuple[list[str], dict[str, str]]:
    """The argv for one row of a table, and variables to add to its environment.

    A stored sweep may not have passed check_sweep. A shell that it starts gets the text that it always did,
    and a value that the line's own shell would change raises InputError.
    """
    if not spec.columns:
        return ["/bin/sh", "-c", *spec.command] if spec.shell else list(spec.command), {}
    try:
        words = _template(spec)
        for one in _placeholders(words):
            if rule := next((rule for rule in one.rules if not rule.allows(row[one.column])), None):
                raise _refusal(spec, one.column, row[one.column], rule, "")
    except BadValue as problem:
        raise InputError(problem.message) from None
    argv = [
        "".join(part if isinstance(part, str) else part.reference or part.text(row) for part in word)
        for word in words
    ]
    if not spec.shell:
        return argv, {}
    variables = {_variable(number): value for number, value in enumerate(row)}
    variables |= {one.variable: one.text(row) for one in _placeholders(words) if one.variable}
    return ["/bin/sh", "-c", *argv], variables


def shown_command(spec: JobSpec, row: tuple[str, ...]) -> list[str]:
    """A member's arguments for people to read: as typed, if it cannot be started."""
    try:
        return fill_command(spec, row)[0]
    except InputError:
        return list(spec.command)


def _variable(column: int) -> str:
    return f"TIDEMILL_COLUMN_{column}"


def _placeholders(words: Sequence[_Word]) -> Iterator[_Placeholder]:
    return (part for word in words for part in word if isinstance(part, _Placeholder))


def _refusal(spec: JobSpec, column: int, value: str, rule: _Rule, whose: str) -> BadValue:
    name = f"{{{spec.columns[column]}}}"
    cure = (
        f'Begin the line with `export V={name};` and write "$V" there, where the shell expands it'
        if spec.shell
        else f'Put `env V={name}` before the command, and write "$V" in the script'
    )
    return BadValue(
        f"the value {shown(value)}{whose} would not arrive as typed: {name} {rule.why}. {cure}.", "each"
    )


def _refuse_placeholders_in_env(spec: JobSpec, used: set[str]) -> None:
    for variable, value in spec.env.items():
        for name in _PLACEHOLDER.findall(value):
            if name in spec.columns and name not in used:
                raise BadValue(
                    f"{{{name}}} is filled in only in the command. "
                    f"Begin it with `env {variable}={{{name}}}`.",
                    "env",
                )


def _template(spec: JobSpec) -> tuple[_Word, ...]:
    return _parse(spec.command, spec.shell, spec.columns, frozenset((*spec.env, *spec.secrets)))


@functools.lru_cache(_CACHED_COMMANDS)
def _parse(
    command: tuple[str, ...], shell: bool, columns: tuple[str, ...], variables: frozenset[str]
) -> tuple[_Word, ...]:
    """Swaps each placeholder for a word of its own, and asks how the shells would read that word."""
    longest = max((len(run) for word in command for run in re.findall("Z+", word)), default=0)
    edge = "Z" * (longest + 1)
    marker, numbers = re.compile(rf"(Q{edge}[0-9]+Q)"), {name: number for number, name in enumerate(columns)}
    names: dict[str, str] = {}
    bare: set[str] = set()

    def mark(match: re.Match[str]) -> str:
        if match[1] not in numbers:
            return match[0]
        if not match.string.endswith("$", 0, match.start()):
            bare.add(match[1])
        names[word := f"Q{edge}{len(names)}Q"] = match[1]
        return word

    marked = [_PLACEHOLDER.sub(mark, word) for word in command]
    analysis = ShellAnalysis(marker)
    if shell:
        analysis.read_script(marked[0])
    else:
        analysis.read_arguments(marked)
    if len(analysis.positions) > MAX_PLACEHOLDERS_IN_SCRIPTS:
        limit = f"{MAX_PLACEHOLDERS_IN_SCRIPTS:,}"
        raise BadValue(
            f"its shell text has more placeholders than the limit of {limit}. Use a script.", "command"
        )

    def resolve(word: str, before: str) -> str | _Placeholder:
        name, positions = names[word], analysis.positions.get(word, [])
        is_set = name in variables or name in analysis.assigned
        if before.endswith("$") and _is_a_variable(name, positions, is_set, name in bare):
            return f"{{{name}}}"
        if shell and positions[0].context in (Quoting.UNQUOTED, Quoting.COMMAND) and _is_escaped(before):
            return f"{{{name}}}"
        form = _REFERENCES.get(positions[0].context, "") if shell else ""
        for position in positions:
            _refuse_neighbours(name, position, is_text=not form or position is not positions[0])
        inner = positions[1:] if shell else positions
        variable, quotable = _variable(numbers[name]), None
        if (form or not shell) and len(inner) == 1 and _is_a_free_word(inner[0]):
            # A shell that reads a here-document gets each value as one word, as the line's own shell does.
            is_fed = shell and positions[0].context is Quoting.HERE_DOCUMENT
            variable += "_FED" if is_fed else "_QUOTED"
            quotable = _ONE_LINE if is_fed else _QUOTABLE
        return _Placeholder(
            numbers[name],
            form and form % variable,
            form and variable,
            tuple(_rules(positions[0], marker, is_nested=False)) if shell and not form else (),
            tuple(rule for one in inner for rule in _rules(one, marker, is_nested=True)),
            quotable,
        )

    return tuple(
        tuple(resolve(part, parts[index - 1]) if index % 2 else part for index, part in enumerate(parts))
        for parts in map(marker.split, marked)
    )


def _is_a_free_word(position: Position) -> bool:
    """Outside quotes and braces, so that quotes may be put around a value."""
    before = _before(position)
    is_in_braces = before.rfind("{") > before.rfind("}")
    return position.context is Quoting.UNQUOTED and not is_in_braces and not before.endswith("$")


def _before(position: Position) -> str:
    return position.script[max(position.start - _NEIGHBOUR_CHARS, 0) : position.start]


def _is_escaped(before: str) -> bool:
    return (len(before) - len(before.rstrip("\\"))) % 2 == 1


def _active_text_before(position: Position) -> str:
    """Without the escaped characters and `$$`, so that each dollar sign left begins an expansion."""
    if position.context in _LITERAL:
        return ""
    if position.context is Quoting.UNKNOWN:  # a shell further in may get the text without its backslashes
        return _before(position).replace("\\", "")
    return re.sub(r"\\.|\$\$", " ", _before(position), flags=re.S)


def _is_a_variable(name: str, positions: list[Position], is_set: bool, is_also_bare: bool) -> bool:
    """Whether ${name} is somebody else's, and not a dollar sign and then the value."""
    if is_set:
        return True
    if any(_active_text_before(position).endswith("$") for position in positions):
        raise BadValue(
            f"${{{name}}} is a shell variable, which nothing sets. Write {{{name}}} for the column, "
            f"or ${name} for a variable.",
            "command",
        )
    return is_also_bare and not any(_before(position).endswith("\\$") for position in positions)


def _refuse_neighbours(name: str, position: Position, is_text: bool) -> None:
    context, before = position.context, _before(position)
    if context is Quoting.DOLLAR_QUOTES:
        follows_backslash = _is_escaped(re.sub(r"(?<=\\)(c|[xuU][0-9A-Fa-f]*|[0-7]{1,2})\Z", "", before))
    else:
        follows_backslash = context not in _LITERAL and _is_escaped(before)
    if follows_backslash:
        raise BadValue(
            f"the backslash before {{{name}}} could mean two things. Double it for a backslash and then "
            f"the value, or rename the column to keep the braces.",
            "command",
        )
    if is_text and re.search(r"\$([A-Za-z_][A-Za-z0-9_]*)\Z", _active_text_before(position)):
        raise BadValue(
            f"the value of {{{name}}} would become part of a variable's name. Put that name in braces.",
            "command",
        )


def _rules(position: Position, marker: re.Pattern[str], is_nested: bool) -> Iterator[_Rule]:
    """For a value that is put into the script as text."""
    context, script, before = position.context, position.script, _before(position)
    if context is Quoting.UNKNOWN and before.rfind("((") > before.rfind("))"):
        context = Quoting.ARITHMETIC
    place, pattern, allowed = _ALLOWED[context]
    if context is Quoting.QUOTED_HERE_DOCUMENT and is_nested:
        place, pattern, allowed = _ALLOWED_IN_A_NESTED_DOCUMENT
    if context is Quoting.ARITHMETIC and before.endswith("10#"):
        pattern, allowed = "[0-9]{1,18}", "only digits"
    place = f"stands {place}{' in text that a shell runs' if is_nested else ''}"
    yield _Rule(re.compile(pattern, re.S).fullmatch, f"{place}, so it takes {allowed}")
    if context in (Quoting.UNQUOTED, Quoting.UNKNOWN):
        after = script[position.end : position.end + _NEIGHBOUR_CHARS]
        if not re.search(rf"[{_PLAIN}]\Z", _DEFAULT_OF_A_VARIABLE.sub("", marker.sub("", before))):
            yield _Rule(bool, f"{place}, where an empty value would vanish")
        follows_only_digits = re.search(r"(\A|\s)[0-9]*\Z", marker.sub("", before))
        if follows_only_digits and re.match(r"[0-9]*[<>]", marker.sub("", after)):
            yield _Rule(
                lambda text: not text.isdigit(), f"{place}, where a number would join the redirection"
            )
        if re.search(r"\{[^\s}]*\Z", before):
            yield _Rule(lambda text: "," not in text, f"{place}, where a comma would split it at the braces")
    if "<<" in script and context is not Quoting.COMMAND:
        yield from _document_end_rules(position, marker)


def _document_end_rules(position: Position, marker: re.Pattern[str]) -> Iterator[_Rule]:
    """A here-document ends at a line of the script, so the value's line must not become such a line."""
    script = position.script
    head = marker.split(script[script.rfind("\n", 0, position.start) + 1 : position.start])[0].lstrip("\t")
    tail = marker.split(script[position.end :].partition("\n")[0])[-1]
    for delimiter in set(re.findall(r"""<<-?[ \t]*['"\\]*([^\s'"<>;&|()]+)""", script)):
        if delimiter.startswith(head) and delimiter.endswith(tail):
            middle = delimiter[len(head) : len(delimiter) - len(tail)]
            line = script[script.rfind("\n", 0, position.start) + 1 :].partition("\n")[0]
            is_alone = len(marker.findall(line)) == 1
            yield _Rule(
                middle.__ne__ if is_alone else functools.partial(_is_not_in, middle),
                f"stands at a place where {shown(middle)} would end the here-document",
            )


def _is_not_in(text: str, value: str) -> bool:
    return value not in text
