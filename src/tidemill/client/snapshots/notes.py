"""Tells the submitter where a job's files will differ from those at the prompt, and what to do about it."""

from __future__ import annotations

import contextlib
import json
import os
import posixpath
import re
import shlex
import stat
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from tidemill.client.shell_context import command_words, own_variables
from tidemill.client.snapshots.ignore_rules import OWN_FILE
from tidemill.client.snapshots.repositories import Repository
from tidemill.client.snapshots.snapshot import Snapshot
from tidemill.client.snapshots.walk import Omitted
from tidemill.client.variable_notes import names_read
from tidemill.common.formatting import some_of
from tidemill.config.jobs.input_sources import inputs_of
from tidemill.config.jobs.project_defaults import read_defaults
from tidemill.files.layers import is_within
from tidemill.model.errors import InputError
from tidemill.model.spec import JobSpec
from tidemill.protocol.recipes import SEARCH_PATHS

MAX_JOBS_CHECKED = 20
MAX_WORDS_CHECKED = 1000
_DOTENV = re.compile(r"(.*/)?(\.env(\.[^/]+)?|[^/]+\.env)")


def notes_for(snapshot: Snapshot, spec: JobSpec) -> list[str]:
    words = _words(spec)
    named = {posixpath.normpath(word) for word in words}
    return [
        *_left_out(snapshot, spec, named),
        *_hidden_by_inputs(snapshot, spec),
        *_links(snapshot, spec),
        *_kinds_and_modes(snapshot),
        *_checkpoints(snapshot, spec),
        *_command(snapshot, words),
        *_absolute_paths(snapshot, spec, words),
        *_defaults_above(snapshot, spec),
        *_no_commit(snapshot),
    ]


def notes_for_all(jobs: Iterable[tuple[Snapshot, JobSpec]]) -> list[str]:
    """Each note once. Of a file's many entries, only the first are looked at."""
    notes = (note for job in islice(jobs, MAX_JOBS_CHECKED) for note in notes_for(*job))
    return list(dict.fromkeys(notes))


def _words(spec: JobSpec) -> list[str]:
    """The parts of the command that could be paths."""
    values = (word.rpartition("=")[2] for word in command_words(spec)[:MAX_WORDS_CHECKED])
    return list(dict.fromkeys(filter(None, values)))


def _line_to_send(path: str) -> str:
    return "!" + re.sub(r"[\\*?\[]", r"\\\g<0>", path)


def _line_for_first(paths: Sequence[str]) -> str:
    """One line for all the files of a kind in a folder, where there are several."""
    kinds = [(posixpath.dirname(path), posixpath.splitext(path)[1]) for path in paths]
    folder, suffix = kinds[0]
    if folder and suffix.removeprefix(".").isalnum() and kinds.count(kinds[0]) > 1:
        return f"{_line_to_send(folder)}/*{suffix}"
    return _line_to_send(paths[0])


def _left_out(snapshot: Snapshot, spec: JobSpec, named: Collection[str]) -> Iterator[str]:
    """Caches, environments and what .tidemillignore lists are named only if the job seems to need them."""
    listing = snapshot.listing
    bare = {path.rstrip("/"): path for path in listing.left_out}
    needed = {
        bare[root]
        for path in named
        if (root := _root_of(path, bare)) and os.path.lexists(snapshot.folder / path)
    }
    ignored = [
        path
        for path, why in listing.left_out.items()
        if (why is Omitted.IGNORED or (why is Omitted.CACHE and path in needed))
        and not is_within(path.rstrip("/"), spec.checkpoint_paths)
        and not _holds_an_input(snapshot.folder / path, spec)
    ]
    ignored.sort(key=lambda path: (path not in needed, path.count("/", 0, -1), path))
    dotenvs = [path for path in ignored if _DOTENV.fullmatch(path)]
    others = [path for path in ignored if not _DOTENV.fullmatch(path)]
    if others:
        yield (
            f"not sent, as git ignores them: {some_of(others)}. To send one, add a line such as "
            f"`{_line_for_first(others)}` to {OWN_FILE}; without the `!`, the line silences this note."
        )
    if dotenvs and "env_file" not in json.loads(spec.options or "{}"):
        yield (
            f"not sent, as git ignores it: {some_of(dotenvs)}. "
            f"To pass its values as secrets, give `--env-file {shlex.quote(dotenvs[0])}`."
        )
    for why, text in (
        (Omitted.LISTED, f"it is listed in {OWN_FILE}"),
        (Omitted.SECRET, "it is an `env_file`, whose values go as variables to the jobs that name it"),
        (Omitted.ENVIRONMENT, "a virtual environment works only where it was made; write plain `python`"),
    ):
        if paths := sorted(path for path in needed if listing.left_out[path] is why):
            yield f"the command names {some_of(paths)}, which is not sent: {text}"
    quiet = (Omitted.LISTED, Omitted.ENVIRONMENT)
    if large := [p for p in listing.large_skipped if listing.left_out[p] in quiet and p not in needed]:
        yield f"skipped as ignored or a virtual environment: {some_of(large)}"
    if listing.git_problem and ignored:
        yield f"git could not say which ignored files it tracks, so none is sent: {listing.git_problem}"


def _holds_an_input(path: Path, spec: JobSpec) -> bool:
    return any(Path(os.path.abspath(each.source)).is_relative_to(path) for each in inputs_of(spec))


def _hidden_by_inputs(snapshot: Snapshot, spec: JobSpec) -> Iterator[str]:
    for each in inputs_of(spec):
        own = snapshot.folder / each.path
        sources = {os.path.realpath(os.path.join(top, each.source)) for top in ("", snapshot.folder)}
        if os.path.lexists(own) and os.path.realpath(own) not in sources:
            yield f"the job does not see your own {each.path}, as an input takes its place"


def _root_of(path: str, roots: Collection[str]) -> str:
    while path and path not in roots:
        path = path.rpartition("/")[0]
    return path


def _links(snapshot: Snapshot, spec: JobSpec) -> Iterator[str]:
    links, left_out = snapshot.links, {path.rstrip("/"): path for path in snapshot.listing.left_out}
    if outward := [f"{path} -> {link.outside}" for path, link in links.items() if link.outside]:
        yield (
            f"these links lead out of the folder, so they work only on a machine that has the same path, and "
            f"in no container: {some_of(outward)}. To send the files, put a copy in the link's place."
        )
    if lost := {path: root for path, link in links.items() if (root := _root_of(link.inside, left_out))}:
        shown = [f"{path} -> {links[path].inside}" for path in lost]
        yield (
            f"these links lead to something that is not sent: {some_of(shown)}. To send it, add a line such "
            f"as `{_line_to_send(left_out[next(iter(lost.values()))])}` to {OWN_FILE}."
        )
    if pairs := [" and ".join(pair) for pair in snapshot.listing.hard_links()]:
        yield f"these hard links are separate files in the job: {some_of(pairs)}. A symlink would stay one."
    leaving = {path for path, link in links.items() if link.outside}
    for path in spec.checkpoint_paths:
        if is_within(path, leaving):
            yield f"--checkpoint {path} lies behind such a link, so it is not saved. Remove the link."


def _kinds_and_modes(snapshot: Snapshot) -> Iterator[str]:
    listing = snapshot.listing
    if special := sorted(path for path, why in listing.left_out.items() if why is Omitted.SPECIAL):
        yield (
            f"not sent, as they are pipes, sockets or devices: {some_of(special)}. "
            f"Have the job make them, use --in-place, or list them in {OWN_FILE}."
        )
    if altered := sorted(path for path, status in listing.found.items() if _loses_mode(status.st_mode)):
        yield (
            f"in the job no file is setuid or setgid, and no folder is read-only: {some_of(altered)}. "
            "If that matters, begin the command with `chmod`."
        )


def _loses_mode(mode: int) -> bool:
    if stat.S_ISDIR(mode):
        return mode & stat.S_IRWXU != stat.S_IRWXU
    return bool(mode & (stat.S_ISUID | stat.S_ISGID))


def _checkpoints(snapshot: Snapshot, spec: JobSpec) -> Iterator[str]:
    """An earlier run may have brought some back, from which a script would go on."""
    for path in spec.checkpoint_paths:
        left_out = [
            name
            for name, why in snapshot.listing.left_out.items()
            if why is Omitted.IGNORED
            and (is_within(name.rstrip("/"), [path]) or is_within(path, [name.rstrip("/")]))
        ]
        entries = snapshot.manifest.entries
        if left_out and os.path.lexists(snapshot.folder / path):
            yield (
                f"the job starts without your {some_of(left_out)}, which git ignores, and its own {path} "
                f"will land among those files. To go on from them, add `{_line_to_send(left_out[0])}` to "
                f"{OWN_FILE}."
            )
        elif any(entry.digest and entry.size and is_within(entry.path, [path]) for entry in entries):
            yield f"the job starts with your present {path}. To start afresh, move that away."


def _command(snapshot: Snapshot, words: Sequence[str]) -> Iterator[str]:
    folder = snapshot.folder
    above = [
        word
        for word in words
        if posixpath.normpath(word).partition("/")[0] == ".."
        and os.path.isdir(folder / posixpath.dirname(word))
    ]
    if above:
        yield (
            f"the command names {some_of(above)}, outside the folder that is sent and brought back. "
            "Submit from a folder that holds it too, or use --in-place."
        )
    if "git" in words and snapshot.listing.is_in_repository:
        yield "the job's copy has no .git. Read the commit from $TIDEMILL_GIT_COMMIT, or use --in-place."


def _absolute_paths(snapshot: Snapshot, spec: JobSpec, words: Sequence[str]) -> Iterator[str]:
    folder = snapshot.folder
    pwd = os.environ.get("PWD", "")
    spellings = {str(folder), pwd} if os.path.realpath(pwd) == str(folder) else {str(folder)}
    if absolute := [word for word in words if word.startswith("/") and is_within(word, spellings)]:
        yield (
            f"the command names {some_of(absolute)}, which is this machine's and not the job's copy. "
            "Write it as a relative path."
        )
    if names := _variables_within(snapshot, spec, spellings):
        yield (
            f"these variables hold a path in this machine's folder, and not in the job's copy: "
            f"{some_of(names)}. Give each a relative path."
        )


def _variables_within(snapshot: Snapshot, spec: JobSpec, spellings: Collection[str]) -> list[str]:
    """Search paths are moved for the job. What is not sent, such as an environment, is meant to stay."""
    left_out = {f"{top}/{path.rstrip('/')}" for top in spellings for path in snapshot.listing.left_out}
    names = {
        name
        for name, value in {**own_variables(), **spec.env}.items()
        if name not in SEARCH_PATHS and is_within(value, spellings) and not is_within(value, left_out)
    }
    if names - spec.env.keys():  # a shell has many that no job reads
        files = (entry.path for entry in snapshot.manifest.entries if entry.digest)
        names &= {*spec.env, *names_read(spec, snapshot.folder, files)}
    return sorted(names)


def _no_commit(snapshot: Snapshot) -> Iterator[str]:
    repository = Repository.around(snapshot.folder)
    if repository and (problem := repository.access_problem()):
        yield f"the job's commit is not recorded, as git cannot read this repository: {problem}"


def _defaults_above(snapshot: Snapshot, spec: JobSpec) -> Iterator[str]:
    """They name paths from their own folder, so they hold only where that is the workdir."""
    folder = snapshot.folder
    repository = None if spec.hold else Repository.around(folder)
    above = [each for each in folder.parents if repository and each.is_relative_to(repository.top)]
    with contextlib.suppress(InputError):  # a job that does not use them is not stopped by their faults
        nearest = next(filter(None, map(read_defaults, [folder, *above] if above else [])), None)
        if nearest and nearest.path.parent != folder:
            yield (
                f"the default options in {nearest.path} do not apply, as that folder is not the workdir. "
                "Submit from there, or put a tidemill.toml here, which may be empty."
            )
