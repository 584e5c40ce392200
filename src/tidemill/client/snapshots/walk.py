"""Decides which files of a workdir are sent with a job."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from tidemill.client.folder_cache import FolderCache
from tidemill.client.snapshots.ignore_rules import OWN_FILE, IgnoreRules, RuleReader
from tidemill.common.formatting import describe_bytes
from tidemill.config.home import Home
from tidemill.model.errors import InputError
from tidemill.model.resources import GIB, MIB

MAX_SNAPSHOT_FILES = 200_000
MAX_SNAPSHOT_BYTES = 10 * GIB
# What the user meant to leave out is worth a mention from this size, or this many files.
LARGE_BYTES = 5 * MIB
LARGE_FILES = 1000
MAX_FILES_MEASURED = 20_000
_ENVIRONMENT_FILES = ("pyvenv.cfg", "conda-meta")
# What tools and editors leave behind, and no job misses. It decides only what is mentioned, not what is sent.
_CACHE_NAME = (
    r"__pycache__|\.(\w+[_-])?cache|\.ipynb_checkpoints|\.(hypothesis|tox|nox|eggs|idea|vscode|direnv|DS_Store)"
    r"|\.coverage(\..+)?|htmlcov|Thumbs\.db|nohup\.out|.+\.(py[co]|egg-info|sw[op]|o)|.+~|\#.+\#"
)


class Omitted(Enum):
    """Why something is not sent."""

    IGNORED = auto()  # by git
    CACHE = auto()  # likewise
    ENVIRONMENT = auto()
    LISTED = auto()  # in .tidemillignore
    SECRET = auto()  # a dotenv file whose values go as secrets
    SPECIAL = auto()  # a named pipe, a socket or a device


@dataclass
class WorkdirListing:
    found: dict[str, os.stat_result] = field(default_factory=dict)  # by relative path
    left_out: dict[str, Omitted] = field(default_factory=dict)  # a folder's path ends in "/"
    large_skipped: list[str] = field(default_factory=list)  # among those
    is_in_repository: bool = False
    git_problem: str = ""

    def hard_links(self) -> list[tuple[str, str]]:
        """Pairs of paths that are one file."""
        first: dict[tuple[int, int], str] = {}
        shared = sorted(p for p, s in self.found.items() if s.st_nlink > 1 and stat.S_ISREG(s.st_mode))
        pairs = [(first.setdefault((self.found[p].st_dev, self.found[p].st_ino), p), p) for p in shared]
        return [(one, other) for one, other in pairs if one != other]


def list_workdir(
    workdir: Path, home: Home, secret_files: Collection[Path] = (), replaced: Collection[str] = ()
) -> WorkdirListing:
    """The paths are resolved. Reads no file's content, so a refusal is quick."""
    if workdir == home.path:
        raise InputError(f"{workdir} is Tidemill's own home, which no job may see. Give another --workdir.")
    try:
        with contextlib.closing(RuleReader(FolderCache(home, "patterns", workdir))) as reader:
            return _Walk(workdir, home.path, reader, secret_files, replaced).run()
    except OSError as error:
        raise unreadable(error) from None


class _Walk:
    def __init__(
        self,
        workdir: Path,
        home: Path,
        reader: RuleReader,
        secret_files: Collection[Path],
        replaced: Collection[str],
    ) -> None:
        self._passed_over = {str(home), *(str(workdir / path) for path in replaced)}
        self._secret_files = set(map(str, secret_files))
        self._workdir = workdir
        self._reader = reader
        self._start = len(str(workdir).rstrip("/")) + 1
        self._listing = WorkdirListing()
        self._total_bytes = 0
        self._files_measured = 0
        # The last item is set in a folder that is entered only for some of its files.
        self._pending: list[tuple[str, IgnoreRules, Omitted | None]] = [
            (str(workdir), reader.above(workdir), None)
        ]

    def run(self) -> WorkdirListing:
        listing, repositories = self._listing, self._reader.repositories
        while self._pending:
            folder, rules, inherited = self._pending.pop()
            with contextlib.suppress(FileNotFoundError):  # deleted just now
                with os.scandir(folder) as scan:
                    items = list(scan)
                rules = self._reader.within(rules, folder, {item.name for item in items})
                for item in items:
                    self._visit(item, rules, inherited)
        listing.large_skipped.sort()
        listing.is_in_repository = bool(repositories)
        listing.git_problem = next((each.problem for each in repositories if each.problem), "")
        return listing

    def _visit(self, item: os.DirEntry[str], rules: IgnoreRules, inherited: Omitted | None) -> None:
        if item.name == ".git" or item.path in self._passed_over:
            return
        try:
            status = item.stat(follow_symlinks=False)
        except FileNotFoundError:
            return
        path, is_folder = item.path[self._start :], stat.S_ISDIR(status.st_mode)
        why = _why_omitted(item, is_folder, rules, inherited)
        if item.path in self._secret_files and rules.own_rules_send(item.path, is_folder) is None:
            why = Omitted.SECRET
        if not (is_folder or stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
            if why is None:
                self._listing.left_out[path] = Omitted.SPECIAL
            return
        if why and not _is_sent_anyway(item.path, is_folder, why, rules):
            self._listing.left_out[shown := path + "/" * is_folder] = why
            is_measured = why is not Omitted.CACHE
            if is_measured and (self._is_large(item.path) if is_folder else status.st_size >= LARGE_BYTES):
                self._listing.large_skipped.append(shown)
            return
        self._listing.found[path] = status
        self._total_bytes += 0 if is_folder else status.st_size
        if len(self._listing.found) > MAX_SNAPSHOT_FILES or self._total_bytes > MAX_SNAPSHOT_BYTES:
            raise self._too_large()
        if is_folder:
            if why is None and (inherited or rules.git_ignores(item.path, is_folder)):
                rules = self._reader.without_dotenvs(rules)
            self._pending.append((item.path, rules, why))

    def _is_large(self, folder: str) -> bool:
        pending, files, size_bytes = [folder], 0, 0
        while pending and self._files_measured < MAX_FILES_MEASURED:
            try:
                with os.scandir(pending.pop()) as items:
                    for item in items:
                        files += 1
                        self._files_measured += 1
                        if item.is_dir(follow_symlinks=False):
                            pending.append(item.path)
                        else:
                            size_bytes += item.stat(follow_symlinks=False).st_size
                        if files >= LARGE_FILES or size_bytes >= LARGE_BYTES:
                            return True
            except OSError:
                continue
        return False

    def _too_large(self) -> InputError:
        by_size = self._total_bytes > MAX_SNAPSHOT_BYTES
        weights: Counter[str] = Counter()
        for path, status in self._listing.found.items():
            weights[path.partition("/")[0]] += status.st_size if by_size else 1
        limit = describe_bytes(MAX_SNAPSHOT_BYTES) if by_size else f"{MAX_SNAPSHOT_FILES:,} files"
        return InputError(
            f"{self._workdir} holds more than the {limit} that a snapshot may have; the most is in "
            f"{weights.most_common(1)[0][0]}. List what the job does not need in {OWN_FILE}, "
            "or use --workdir, --no-workdir or --in-place."
        )


def _why_omitted(
    item: os.DirEntry[str], is_folder: bool, rules: IgnoreRules, inherited: Omitted | None
) -> Omitted | None:
    sends = rules.own_rules_send(item.path, is_folder)
    if sends is False:
        return Omitted.LISTED
    if is_folder and _is_environment(item.path):
        return Omitted.ENVIRONMENT
    if sends or not (inherited or rules.git_ignores(item.path, is_folder)):
        return None
    # pytest, ruff and mypy put a .gitignore inside their cache, so only its contents are ignored.
    names = (item.name, os.path.basename(os.path.dirname(item.path)))
    is_cache = any(re.fullmatch(_CACHE_NAME, name) for name in names)
    return Omitted.CACHE if is_cache else inherited or Omitted.IGNORED


def _is_sent_anyway(path: str, is_folder: bool, why: Omitted, rules: IgnoreRules) -> bool:
    """All that git tracks is, and so is an empty folder, which a script may expect to write into."""
    if why is Omitted.LISTED:
        return False
    if is_folder and why is not Omitted.ENVIRONMENT and rules.sends_from(path):
        return True
    return rules.is_tracked(path) or (is_folder and why is Omitted.IGNORED and _is_empty(path))


def _is_empty(folder: str) -> bool:
    try:
        with os.scandir(folder) as items:
            return next(items, None) is None
    except OSError:
        return False


def _is_environment(folder: str) -> bool:
    return any(os.path.lexists(os.path.join(folder, mark)) for mark in _ENVIRONMENT_FILES)


def unreadable(error: OSError) -> InputError:
    return InputError(f"Cannot read {error.filename}: {error.strerror}. Mend that, or list it in {OWN_FILE}.")
