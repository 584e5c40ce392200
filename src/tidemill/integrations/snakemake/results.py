"""Puts what a job wrote where Snakemake expects it."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tidemill.common.formatting import some_of
from tidemill.model.errors import TidemillError


@dataclass(frozen=True)
class Delivery:
    """Paths are absolute, and `staged` is a folder into which the job's outputs were fetched."""

    root: str
    outputs: list[str]
    folders: set[str]  # the outputs that are marked directory()
    input_stamps: dict[str, tuple[int, int]]  # each file's size and time when it was sent
    submitted_ns: int

    def check_inputs(self) -> None:
        """Snakemake would record the outputs as made from the inputs as they are now."""
        changed = [p for p, sent in self.input_stamps.items() if _stamp(p) != sent]
        if changed:
            raise TidemillError(
                f"{some_of(sorted(map(os.path.relpath, changed)))} changed while the job ran, "
                "so its result is out of date. Run the workflow again."
            )

    def place(self, staged: Path, paths: Iterable[str]) -> None:
        for path in paths:
            source = staged / os.path.relpath(path, self.root)
            if _is_folder(source) and _is_folder(Path(path)) and path not in self.folders:
                continue  # a folder of logs, which is merged as undeclared files are
            if os.path.lexists(source):
                _move(source, Path(path))

    def place_undeclared(self, staged: Path) -> list[str]:
        """After `place`. Returns those whose namesakes here have changed since the submit, and so stay."""
        kept = []
        for folder, folders, names in os.walk(staged):
            for source in (Path(folder, name) for name in (*folders, *names)):
                target = self.root / source.relative_to(staged)
                if not _is_folder(source):
                    if _is_folder(target) or _changed_ns(target) > self.submitted_ns:
                        kept.append(os.path.relpath(target))
                    else:
                        _move(source, target)
                elif not os.path.lexists(target):
                    target.mkdir()
        return kept


def remove(path: Path, *, whole_folder: bool) -> None:
    """As with Snakemake, a folder goes only where it is itself the output."""
    if not _is_folder(path):
        path.unlink(missing_ok=True)
    elif whole_folder:
        shutil.rmtree(path)


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    remove(target, whole_folder=_is_folder(source))
    if target.exists():
        raise TidemillError(f"{target} is a folder, but the job made a file. Move the folder away.")
    shutil.move(source, target)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _changed_ns(path: Path) -> int:
    return path.lstat().st_ctime_ns if os.path.lexists(path) else 0


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
