"""Names the submitter's variables that a project reads, for a job that may run without them."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from tidemill.client.shell_context import own_variables
from tidemill.common.formatting import some_of
from tidemill.model.spec import JobSpec

PASSING_FLAGS = ("--env", "--secret")
MAX_FILES_READ = 500
MAX_FILE_BYTES = 256 << 10
_NAME = rb"([A-Za-z_][A-Za-z0-9_]*)"
_IN_CODE = re.compile(rb"""(?:environ(?:\.get|\.pop|\.setdefault)?|getenv)\s*[\[(]\s*["']""" + _NAME)
_IN_SCRIPTS = re.compile(rb"\$[{(]?(?:(?:oc\.)?env:)?" + _NAME)
_IN_WORKFLOWS = re.compile(rb"""(?:(?:environ(?:\.get)?|getenv)\s*[\[(]\s*["']|\$\{*)""" + _NAME)
_PATTERNS = {
    **dict.fromkeys((".py", ".R", ".r", ".c", ".cpp", ".cu"), _IN_CODE),
    **dict.fromkeys((".sh", ".bash", ".yaml", ".yml", ".mk"), _IN_SCRIPTS),
    **dict.fromkeys(("Snakefile", ".smk"), _IN_WORKFLOWS),
}
# Python reads these itself, so no project need mention them.
_ALWAYS_READ = ("PYTHONPATH", "PYTHONHASHSEED", "PYTHONOPTIMIZE")
# Each machine has its own, and the submitter's would be wrong there.
_OF_THE_MACHINE = re.compile(
    r"HOME|USER|USERNAME|LOGNAME|SHELL|PATH|TERM|DISPLAY|HOSTNAME|TMPDIR|TMP|TEMP|EDITOR|PAGER|COLUMNS|LINES|LANG"
    r"|VIRTUAL_ENV|(LC|XDG|SSH|CONDA|CUDA|LD|DYLD|TIDEMILL|MASTER|PET)_\w+"
)


def names_read(spec: JobSpec, folder: Path | None, paths: Iterable[str]) -> set[str]:
    """The variables that the command or the code can be seen to read. `paths` are the snapshot's files."""
    read = {*_ALWAYS_READ, *(_names_in(folder, paths) if folder else ())}
    if spec.shell:
        read.update(map(os.fsdecode, _IN_SCRIPTS.findall(os.fsencode(spec.command[0]))))
    else:
        read.update(map(os.fsdecode, _IN_CODE.findall(os.fsencode(" ".join(spec.command)))))
    return read


def variables_note(
    spec: JobSpec, folder: Path | None, paths: Iterable[str], flags: Iterable[str] = PASSING_FLAGS
) -> str:
    """Empty if the job would miss nothing that can be seen."""
    missing = (names_read(spec, folder, paths) & own_variables().keys()) - {*spec.env, *spec.secrets}
    names = sorted(name for name in missing if not _OF_THE_MACHINE.fullmatch(name))
    if not names:
        return ""
    return (
        "on another machine or in a container, the job will not have these variables of yours, which it may "
        f"read: {some_of(names)}. "
        f"Pass each as in {' or '.join(f'`{flag} {names[0]}`' for flag in flags)}."
    )


def _kind(path: str) -> str:
    return os.path.splitext(path)[1] or os.path.basename(path)


def _names_in(folder: Path, paths: Iterable[str]) -> Iterator[str]:
    """Of a large project, the files nearest to its top are read. Hidden folders hold tools' settings."""
    sources = [path for path in paths if _kind(path) in _PATTERNS and "/." not in f"/{path}"]
    for path in sorted(sources, key=lambda path: path.count("/"))[:MAX_FILES_READ]:
        with contextlib.suppress(OSError), open(folder / path, "rb") as file:
            found = _PATTERNS[_kind(path)].findall(file.read(MAX_FILE_BYTES))
            yield from map(os.fsdecode, found)
