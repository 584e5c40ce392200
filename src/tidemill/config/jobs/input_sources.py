"""How `--input PATH=SOURCE` is written, and what it means for each member of a sweep."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tidemill.common.s3_address import S3Address
from tidemill.config.value_types import BadValue, ValueType, as_text, either, list_of, text
from tidemill.inputs.names import shown
from tidemill.model.spec import JobSpec

MAX_INPUTS = 100
MAX_SOURCES = 20_000  # different ones in a submission's entry, each of which is looked up
MAX_SOURCE_BYTES = 16 << 10
MAX_NAME_BYTES = 255
HIDDEN = "..."
_TEXT = text(MAX_SOURCE_BYTES)
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_WEB_ADDRESS = re.compile(r"(https://)(?:([^/?#]*)@)?([^/?#@]+[^?#]*)(\?[^#]+)?.*", re.IGNORECASE | re.DOTALL)
_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")


class Input(NamedTuple):
    typed_path: str  # with its last "/", if it had one
    source: str

    @classmethod
    def of(cls, assignment: str) -> Input:
        path, _, source = assignment.partition("=")
        return cls(path, source)

    @property
    def path(self) -> str:
        return self.typed_path.removesuffix("/")

    def __str__(self) -> str:
        return f"{self.typed_path}={self.source}"


def inputs_of(spec: JobSpec) -> list[Input]:
    return [Input.of(each) for each in spec.inputs]


def scheme_of(source: str) -> str:
    """In lower case. Empty for a local path."""
    return found[1].lower() if (found := _SCHEME.match(source)) else ""


def without_secrets(source: str) -> str:
    """A web address may carry a login, or a signature in its query."""
    if not (parts := _WEB_ADDRESS.fullmatch(source)):
        return source
    return f"{parts[1]}{f'{HIDDEN}@' if parts[2] else ''}{parts[3]}{f'?{HIDDEN}' if parts[4] else ''}"


def shown_inputs(assignments: Sequence[str]) -> tuple[str, ...]:
    return tuple(str(Input(path, without_secrets(source))) for path, source in map(Input.of, assignments))


def input_syntax(inside_workdir: Callable[[str], str]) -> ValueType:
    """Gives a tuple of PATH=SOURCE. No message shows a source with its secrets."""

    def read_one(assignment: str) -> str:
        typed, source = Input.of(assignment)
        if not (typed.strip() and source.strip()) or "://" in typed:
            raise BadValue("write PATH=SOURCE, as in data=s3://bucket/prefix/ or model.pt=../model.pt.")
        path = inside_workdir(typed.strip())
        if not path.isprintable() or any(len(name.encode()) > MAX_NAME_BYTES for name in path.split("/")):
            raise BadValue(f"{shown(path)} cannot be a file's name. Choose another.")
        is_address = scheme_of(source.strip())
        return str(Input(path + "/" * typed.strip().endswith("/"), source.lstrip() if is_address else source))

    several = list_of(_TEXT.then(read_one), MAX_INPUTS)

    def read(value: object) -> object:
        if isinstance(value, Mapping):
            if any("=" in as_text(path) for path in value):
                raise BadValue("an input's path cannot have '='. Choose another.")
            value = [f"{as_text(path)}={_TEXT.read_at(str(path), source)}" for path, source in value.items()]
        return several.read(value)

    return either(read, several, ValueType(dict, {"type": "object", "additionalProperties": _TEXT.schema}))


def over_defaults(own: Sequence[str], defaults: Sequence[str], folder: str) -> tuple[str, ...]:
    """A project's inputs, whose local sources start at its folder, stay unless the job names their paths."""
    taken = {Input.of(each).path for each in own}
    kept = [each for each in map(Input.of, defaults) if each.path not in taken]
    return (*(str(each._replace(source=_from_folder(each.source, folder))) for each in kept), *own)


def _from_folder(source: str, folder: str) -> str:
    return source if scheme_of(source) or source.startswith(("{", "~")) else os.path.join(folder, source)


def columns_in(source: str, columns: Sequence[str]) -> list[int]:
    return [columns.index(name) for name in _PLACEHOLDER.findall(source) if name in columns]


def sources_by_member(source: str, columns: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Only one, where it names no column. A value goes in as it is."""
    if not columns_in(source, columns):
        return [source]
    numbers = {name: number for number, name in enumerate(columns)}

    def fill(row: Sequence[str]) -> str:
        return _PLACEHOLDER.sub(lambda name: row[numbers[name[1]]] if name[1] in numbers else name[0], source)

    return [fill(row) for row in rows]


def check_inputs(spec: JobSpec, rows: Sequence[Sequence[str]]) -> None:
    """Raises BadValue."""
    if spec.in_place or spec.hold:
        which = "an in-place job" if spec.in_place else "a hold"
        raise BadValue(f"inputs go in a job's working copy, and {which} has none. Leave one out.", "input")
    inputs = inputs_of(spec)
    _check_paths([each.path for each in inputs], spec)
    sources: set[str] = set()
    for each in inputs:
        for column in columns_in(each.source, spec.columns):
            if empty := [index for index, row in enumerate(rows) if not row[column]]:
                name = f"{{{spec.columns[column]}}}"
                raise BadValue(f"{name} is empty for member {empty[0]}. Give it a value.", "input")
        sources.update(sources_by_member(each.source, spec.columns, rows))
        if len(sources) > MAX_SOURCES:
            raise BadValue(
                f"it has more than the limit of {MAX_SOURCES:,} sources. Split the table.", "input"
            )
    for source in sorted(sources):
        if problem := _source_problem(source):
            raise BadValue(problem, "input")


def _check_paths(paths: Sequence[str], spec: JobSpec) -> None:
    for index, path in enumerate(paths):
        if columns_in(path, spec.columns):
            raise BadValue(f"a column is filled in only after the '='. Rename {shown(path)}.", "input")
        for what, others in (("the input", paths[:index]), ("the checkpoint", spec.checkpoint_paths)):
            for other in others:
                if posixpath.commonpath([path, other]) in (path, other):
                    problem = f"{shown(path)} overlaps {what} {shown(other)}. Give each a place of its own."
                    raise BadValue(problem, "input")


def _source_problem(source: str) -> str:
    scheme = scheme_of(source)
    if scheme == "s3":
        try:
            S3Address.parse(source)
        except ValueError as error:
            return f"{error}."
    elif scheme == "https" and not (_WEB_ADDRESS.fullmatch(source) and source.isprintable()):
        return "an https:// source names no host, or has a control character. Retype it."
    elif scheme == "http":
        return "anybody on the way could change what comes over http://. Give an https:// address."
    elif scheme not in ("", "https"):
        return f"a source is s3://, https:// or a local path, and not {scheme[:20]}://."
    return ""
