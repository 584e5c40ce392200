"""Finds, with tree-sitter's Bash grammar, how each shell that reads a command reads given words in it.

The grammar is not a shell, and has gaps. Where its tree shows one, /bin/sh is asked about the line itself.
Failing that, the answer is `Quoting.UNKNOWN`.
"""

from __future__ import annotations

import enum
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING

from tidemill.inputs.shell_commands import (
    runs_file,
    runs_its_input,
    scripts_among,
    variables_set_by,
    without_builtin_prefix,
)
from tidemill.inputs.shell_probes import SyntaxProbes

if TYPE_CHECKING:
    from tree_sitter import Node

MAX_PARSED_CHARS = 300_000  # for one command, with the scripts inside its scripts
MAX_TREE_DEPTH = 200
# In the text of a word, this stands for what is known only when it runs.
_COMPUTED = "_\ue000"
_SUBSTITUTIONS = ("command_substitution", "process_substitution")
_COMPARISONS = ("-eq", "-ne", "-lt", "-le", "-gt", "-ge")
_QUOTE_OR_SUBSTITUTION = re.compile(r"""['"`]|\$[({\[]""")
_SUBSTITUTION_START = re.compile(r"`|\$[({\[]")
_COMMAND_END = re.compile(r"(?<!\\)[;\n]")
_ESCAPE = re.compile(r"\\(.)", re.S)
_ESCAPE_IN_QUOTES = re.compile(r'\\([$`"\\\n])')
_ESCAPE_IN_DOCUMENT = re.compile(r"\\([$`\\\n])")
_INPUTS = ("heredoc_redirect", "herestring_redirect", "process_substitution")
_SIMPLE_SUBSTITUTION = re.compile(
    r"""`[^`\\]*`|\$\{\w+\}|\$\(\([\w\s$+*/%-]*\)\)|\$\((?!\s*case\b)[\w\s$+*/%.:=|-]*\)"""
)


class Quoting(enum.Enum):
    UNQUOTED = enum.auto()
    COMMAND = enum.auto()  # unquoted, and a whole command by itself
    DOUBLE_QUOTES = enum.auto()
    SINGLE_QUOTES = enum.auto()
    DOLLAR_QUOTES = enum.auto()  # $'…'
    HERE_DOCUMENT = enum.auto()
    QUOTED_HERE_DOCUMENT = enum.auto()
    COMMENT = enum.auto()
    ARITHMETIC = enum.auto()
    NAME = enum.auto()  # of a variable, or of an array's element
    EXPANDING = enum.auto()  # outside quotes, in double quotes or in a here-document, but not known which
    UNKNOWN = enum.auto()


_IN_DOCUMENTS = (Quoting.HERE_DOCUMENT, Quoting.QUOTED_HERE_DOCUMENT)


@dataclass(frozen=True)
class Position:
    context: Quoting
    script: str
    start: int
    end: int


class ShellAnalysis:
    """`marker` matches the words to look for. Each is made of letters and digits, and occurs once."""

    def __init__(self, marker: re.Pattern[str]) -> None:
        # By marker: one for each shell that reads it, the outermost first.
        self.positions: dict[str, list[Position]] = defaultdict(list)
        self.assigned: set[str] = set()  # the variables that the scripts set
        self._marker = marker
        self._chars_left = MAX_PARSED_CHARS

    def read_arguments(self, words: Sequence[str]) -> None:
        self.assigned |= variables_set_by(words)
        self._read(list(scripts_among(words)))

    def read_script(self, script: str) -> None:
        self._read([script])
        probes = SyntaxProbes(script)
        for positions in self.positions.values():
            first, *inner = positions
            if first.context is Quoting.UNKNOWN and not inner:
                if probes.expands(first.start, first.end):
                    positions[0] = replace(first, context=Quoting.EXPANDING)
                elif probes.is_in_single_quotes(first.start, first.end):
                    positions[0] = replace(first, context=Quoting.SINGLE_QUOTES)

    def _read(self, scripts: list[str]) -> None:
        for script in scripts:  # it grows by those that each script runs
            markers = list(self._marker.finditer(script))
            if not markers:
                continue
            tree = self._reliable_part(script, markers)
            for match in markers:
                contexts = tree.contexts(match) if tree else [Quoting.UNKNOWN]
                self.positions[match[0]] += [Position(one, script, *match.span()) for one in contexts]
            if tree:
                self.assigned |= tree.assigned()
                scripts += (inner for words in tree.commands.values() for inner in scripts_among(words))
                scripts += tree.documents_run.values()

    def _reliable_part(self, script: str, markers: list[re.Match[str]]) -> _Tree | None:
        """The whole script, or else its first commands: what follows cannot change how those are read."""
        ends = {found.end() for one in markers if (found := _COMMAND_END.search(script, one.end()))}
        for end in (len(script), *sorted(ends, reverse=True)):
            if end <= self._chars_left:
                self._chars_left -= end
                if (tree := _Tree(script[:end], self._marker)).is_reliable:
                    return tree
        return None


class _Tree:
    def __init__(self, script: str, marker: re.Pattern[str]) -> None:
        import tree_sitter
        import tree_sitter_bash

        self._marker = marker
        self._script = script
        # One byte for each character, so that offsets agree. No other character is syntax.
        source = re.sub(r"[^\t\n -~]", "%", script).encode() + b"\n"
        parser = tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))
        self._root = parser.parse(source).root_node
        self._nodes = list(_descendants(self._root))
        self.is_reliable = not self._root.has_error and all(
            self._matches_the_shell(*pair) for pair in self._nodes
        )
        nodes = [node for node, _ in self._nodes if node.type == "command"] if self.is_reliable else []
        self.commands = {node: self._words(node) for node in nodes}
        self._input_runners = [node for node, words in self.commands.items() if runs_its_input(words)]
        bodies = [node for node, _ in self._nodes if node.type == "heredoc_body"] if self.is_reliable else []
        self.documents_run = {body: self._document(body) for body in bodies if self._is_run(body)}

    def assigned(self) -> set[str]:
        names = {name for words in self.commands.values() for name in variables_set_by(words)}
        for node, _ in self._nodes:
            field = {"variable_assignment": "name", "for_statement": "variable"}.get(node.type)
            if field and (name := node.child_by_field_name(field)):
                names.add(self._text(name))
        return names

    def contexts(self, marker: re.Match[str]) -> list[Quoting]:
        """Its own, and then UNKNOWN if the text becomes a shell's input."""
        is_parsed = marker.end() <= len(self._script)
        node = self._root.descendant_for_byte_range(*marker.span()) if is_parsed else None
        if node is None or self._script.endswith(_COMPUTED * 2, 0, marker.start()):
            return [Quoting.UNKNOWN]
        path = [node]
        while parent := path[-1].parent:
            path.append(parent)
        context = self._context(path, marker)
        if context in _IN_DOCUMENTS and any(node in self.documents_run for node in path):
            return [context]  # the document is read next, as a script
        return [context, Quoting.UNKNOWN] if self._is_input_of_a_shell(path, marker[0]) else [context]

    def _text(self, node: Node) -> str:
        return self._script[node.start_byte : node.end_byte]

    def _matches_the_shell(self, node: Node, depth: int) -> bool:
        """False for what the grammar reads otherwise than a shell, or two shells read differently."""
        kind, start, end = node.type, node.start_byte, node.end_byte
        if depth > MAX_TREE_DEPTH:
            return False
        if kind == "comment":
            return start == 0 or self._script[start - 1] in " \t\n;&|("
        if kind == "heredoc_redirect":
            return self._ends_at_its_delimiter(node)
        if kind == "ansi_c_string":  # dash has no such quotes, so it ends them at a \'
            return "'" not in self._script[start + 2 : end - 1]
        if kind == "command_substitution" and self._script.startswith("`", start):
            inner = self._script[start + 1 : end - 1]
            return "`" not in inner and not _ESCAPE_IN_QUOTES.search(inner)
        if kind == "word":
            return not re.search(r"""['"`\n]""", _ESCAPE.sub("", self._text(node)))
        return True

    def _ends_at_its_delimiter(self, redirect: Node) -> bool:
        parts = {child.type: child for child in redirect.children}
        if not {"heredoc_start", "heredoc_end"} <= parts.keys():
            return False
        start, end = parts["heredoc_start"], parts["heredoc_end"]
        delimiter = re.fullmatch(r"""\\?(['"]?)([\w.-]+)\1""", self._text(start))
        if not delimiter or self._marker.search(delimiter[2]):
            return False
        indent = "\t*" if "<<-" in parts else ""
        ending = re.compile(rf"^{indent}({re.escape(delimiter[2])})$", re.M).search(
            self._script, start.end_byte
        )
        return ending is not None and ending.span(1) == (end.start_byte, end.end_byte)

    def _context(self, path: list[Node], marker: re.Match[str]) -> Quoting:
        body = next((node for node in reversed(path) if node.type == "heredoc_body"), None)
        if body is not None:
            return self._context_in_document(body, marker)
        # Quoting starts afresh in a substitution.
        scope = path[: next((i for i, node in enumerate(path) if node.type in _SUBSTITUTIONS), len(path))]
        if not scope:
            return Quoting.UNKNOWN
        leaf, kinds = scope[0], [node.type for node in scope]
        if leaf.type == "comment":
            return Quoting.COMMENT
        if self._is_arithmetic(scope):
            return Quoting.ARITHMETIC
        if "subscript" in kinds or kinds[:2] == ["variable_name", "expansion"]:
            return Quoting.NAME
        if leaf.type in ("raw_string", "ansi_c_string"):
            quotes = Quoting.SINGLE_QUOTES if leaf.type == "raw_string" else Quoting.DOLLAR_QUOTES
            return Quoting.UNKNOWN if "string" in kinds else quotes  # as in "${x:-'…'}"
        if leaf.child_count or _QUOTE_OR_SUBSTITUTION.search(self._unread_part(leaf)):
            return Quoting.UNKNOWN
        if next((kind for kind in kinds if kind in ("string", "expansion")), None) == "string":
            return Quoting.DOUBLE_QUOTES
        command = next((node for node in scope if node.type == "command"), None)
        return Quoting.COMMAND if command and self._text(command) == marker[0] else Quoting.UNQUOTED

    def _unread_part(self, leaf: Node) -> str:
        """Quotes that are left in this text are ones that the grammar passed over, as in a pattern."""
        text = _ESCAPE.sub("", self._text(leaf))
        return text.replace("'", "") if leaf.type == "string_content" else text

    def _is_quoted(self, body: Node) -> bool:
        assert body.parent
        start = next(child for child in body.parent.children if child.type == "heredoc_start")
        return self._text(start)[0] in "'\"\\"

    def _document(self, body: Node) -> str:
        text = self._text(body)
        return text if self._is_quoted(body) else _ESCAPE_IN_DOCUMENT.sub(_escaped, text)

    def _is_run(self, body: Node) -> bool:
        """Whether a here-document goes straight to a shell, or to a file that a shell then runs."""
        assert body.parent
        statement, opening = body.parent.parent, body.parent.start_byte
        command = max(
            (one for one in self.commands if statement and statement.start_byte <= one.start_byte < opening),
            key=lambda one: (one.end_byte, -one.start_byte),
            default=None,
        )
        if statement is None or command is None:
            return False
        return command in self._input_runners or self._writes_a_script(statement)

    def _writes_a_script(self, statement: Node) -> bool:
        return any(
            runs_file(words, self._value(file))
            for redirect, _ in _descendants(statement, within=("file_redirect", "heredoc_redirect"))
            for file in redirect.children_by_field_name("destination")[:1]
            for command, words in self.commands.items()
            if command.start_byte > file.end_byte
        )

    def _context_in_document(self, body: Node, marker: re.Match[str]) -> Quoting:
        if self._is_quoted(body):
            return Quoting.QUOTED_HERE_DOCUMENT
        # The grammar misses substitutions in here-documents, so only text that is in none is certain.
        before = _ESCAPE.sub("", self._script[body.start_byte : marker.start()])
        is_open = _SUBSTITUTION_START.search(_SIMPLE_SUBSTITUTION.sub("", before))
        return Quoting.UNKNOWN if is_open else Quoting.HERE_DOCUMENT

    def _is_arithmetic(self, scope: list[Node]) -> bool:
        for inner, node in pairwise(scope):
            marks = [child.type for child in node.children if child.end_byte <= inner.start_byte]
            if node.type == "arithmetic_expansion" or ("((" in marks and "))" not in marks):
                return True
            if node.type == "expansion" and ":" in marks:  # ${text:offset:length}
                return True
            if node.type == "test_command" and "[[" in marks and self._is_compared(scope):
                return True
            if node.type == "command" and without_builtin_prefix(self.commands[node])[:1] == ["let"]:
                return True
            if node.type == "declaration_command" and re.match(r"\w+\s+-\w*i", self._text(node)):
                return True
        return False

    def _is_compared(self, scope: list[Node]) -> bool:
        comparison = next((node for node in scope if node.type == "binary_expression"), None)
        operator = comparison and comparison.child_by_field_name("operator")
        return operator is not None and self._text(operator) in _COMPARISONS

    def _is_input_of_a_shell(self, path: list[Node], marker: str) -> bool:
        joined = [node for node in path if node.type in ("pipeline", "redirected_statement", "command")]
        kinds = {node.type for node in path}
        if any(node in self.documents_run for node in path):
            return True
        if not joined:
            return False
        is_input = not kinds.isdisjoint(_INPUTS)
        is_piped = "pipeline" in kinds or re.search(r"<<|>\(", self._text(joined[-1]))
        return any(
            joined[-1].start_byte <= runner.start_byte < joined[-1].end_byte
            and (is_input or (is_piped and path[0].start_byte < runner.start_byte))
            and not any(marker in word for word in self.commands[runner])
            for runner in self._input_runners
        )

    def _words(self, command: Node) -> list[str]:
        """As the program gets them. The grammar puts those after a redirection inside its node."""
        nodes = [*command.children_by_field_name("name"), *command.children_by_field_name("argument")]
        statement = command.parent
        while statement and statement.type in ("pipeline", "list", "negated_command"):
            statement = statement.parent if statement.end_byte == command.end_byte else None
        if statement and statement.type == "redirected_statement":
            for redirect, _ in _descendants(statement, within=("file_redirect", "heredoc_redirect")):
                nodes += redirect.children_by_field_name("destination")[1:]
                nodes += redirect.children_by_field_name("argument")
        words: list[str] = []
        end = -1
        for node in sorted(nodes, key=lambda node: node.start_byte):
            is_attached = words and not self._script[end : node.start_byte].replace("\\\n", "")
            words.append((words.pop() if is_attached else "") + self._value(node))
            end = node.end_byte
        return words

    def _value(self, node: Node) -> str:
        text = self._text(node)
        if node.type in ("word", "number") or not node.is_named:
            return _ESCAPE.sub(_escaped, text)
        if node.type == "raw_string":
            return text[1:-1]
        if node.type in ("command_name", "concatenation", "translated_string"):
            return "".join(map(self._value, node.children))
        if node.type == "string":
            return self._value_in_quotes(node)
        if node.type == "process_substitution":
            return "/dev/stdin"
        if re.fullmatch(r"\$\{?(SHELL|BASH)\}?", text):
            return "sh"
        return _COMPUTED + "".join(_COMPUTED * 2 + marker for marker in self._marker.findall(text))

    def _value_in_quotes(self, string: Node) -> str:
        pieces, position = [], string.start_byte + 1
        for child in string.named_children:
            if child.type != "string_content":
                start = child.start_byte + len(self._text(child)) - len(self._text(child).lstrip())
                pieces += [_ESCAPE_IN_QUOTES.sub(_escaped, self._script[position:start]), self._value(child)]
                position = child.end_byte
        return "".join(pieces) + _ESCAPE_IN_QUOTES.sub(_escaped, self._script[position : string.end_byte - 1])


def _escaped(escape: re.Match[str]) -> str:
    return escape[1].replace("\n", "")


def _descendants(root: Node, within: tuple[str, ...] = ()) -> Iterator[tuple[Node, int]]:
    """Each with its depth, the root included. With `within`, it follows only nodes of those types."""
    stack = [(root, 0)]
    while stack:
        node, depth = stack.pop()
        yield node, depth
        stack += ((child, depth + 1) for child in node.named_children if not within or child.type in within)
