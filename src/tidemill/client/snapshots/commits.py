"""The git commit that a folder's code comes from."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from tidemill.client.snapshots.repositories import Repository


class Commit(NamedTuple):
    hash: str = ""
    is_dirty: bool | None = None  # None where git could not tell


def commit_of(folder: Path) -> Commit:
    """A folder is dirty if it has edits or untracked files, or is not in the commit at all."""
    repository = Repository.around(folder)
    if repository is None or not (commit := _object_id(repository, "HEAD")):
        return Commit()
    inner = folder.relative_to(repository.top).as_posix()
    # Without the first option, status rewrites the index, and so may block the user's own git.
    status = ("--no-optional-locks", "--literal-pathspecs", "status", "--porcelain")
    changes, problem = repository.git(*status, "--untracked-files=normal", "--", inner)
    if problem:
        return Commit(commit)
    is_absent = inner != "." and not _object_id(repository, f"{commit}:{inner}")
    return Commit(commit, bool(changes) or is_absent)


def _object_id(repository: Repository, name: str) -> str:
    return repository.git("rev-parse", "--verify", "--quiet", name)[0]
