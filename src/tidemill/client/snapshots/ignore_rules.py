"""The rules of .gitignore and .tidemillignore files.

A pattern is matched against one path, never against its parents: the walk does not enter a folder that is
left out, as in git.
"""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from tidemill.client.folder_cache import FolderCache
from tidemill.client.snapshots.repositories import Repository
from tidemill.inputs.text import decode_leniently
from tidemill.model.errors import InputError

GIT_FILE = ".gitignore"
OWN_FILE = ".tidemillignore"
MAX_IGNORE_FILE_BYTES = 1 << 20
_DOTENV_LINES = (".env", ".env.*", "*.env")

# pathspec's patterns also match all that is below a match. With this last name added to both the pattern and
# the path, they match the path alone.
_END = "/\0"
# Git has these, and pathspec does not.
_CLASSES = {
    "[:alnum:]": "a-zA-Z0-9",
    "[:alpha:]": "a-zA-Z",
    "[:digit:]": "0-9",
    "[:lower:]": "a-z",
    "[:space:]": " \t-\r",
    "[:upper:]": "A-Z",
    "[:xdigit:]": "0-9a-fA-F",
}


class _Rule(NamedTuple):
    pattern: re.Pattern[str]
    keeps: bool
    folders_only: bool
    start: int | None  # where in an absolute path the pattern applies; None for the last name alone
    fixed: str  # the pattern up to its first wildcard
    word: str  # is in every path that it matches, and is far quicker to look for


class IgnoreRules(NamedTuple):
    """Those in force in one folder, the strongest first."""

    own: tuple[_Rule, ...] = ()
    git: tuple[_Rule, ...] = ()
    repository: Repository | None = None  # the nearest

    def own_rules_send(self, path: str, is_folder: bool) -> bool | None:
        """Whether .tidemillignore sends it; None if it does not say."""
        return _keeps(self.own, path, is_folder)

    def sends_from(self, folder: str) -> bool:
        """Whether a `!` line of .tidemillignore spells out a path within it."""
        return any(r.keeps and r.start and r.fixed.startswith(folder[r.start :] + "/") for r in self.own)

    def git_ignores(self, path: str, is_folder: bool) -> bool:
        """Whether or not it is tracked."""
        return _keeps(self.git, path, is_folder) is False

    def is_tracked(self, path: str) -> bool:
        return self.repository is not None and self.repository.tracks(path)


def _keeps(rules: Iterable[_Rule], path: str, is_folder: bool) -> bool | None:
    for rule in rules:
        if rule.word in path and (is_folder or not rule.folders_only):
            subject = path[rule.start :] if rule.start else path.rpartition("/")[2]
            if rule.pattern.match(subject + _END):
                return rule.keeps
    return None


class RuleReader:
    """Caches pathspec's translations, since importing it would add a quarter to the time of a `run`."""

    def __init__(self, cache: FolderCache) -> None:
        self._cache = cache
        self._cached = cache.load()
        self._used: dict[str, list[Any]] = {}
        self.repositories: list[Repository] = []

    def close(self) -> None:
        if self._used != self._cached:
            self._cache.save(self._used)

    def above(self, workdir: Path) -> IgnoreRules:
        """What the repository around `workdir` leaves out, unless that is the workdir itself."""
        chain = [workdir, *workdir.parents]
        around = Repository.around(workdir)
        depth = chain.index(Path(around.top)) if around else 0
        rules = IgnoreRules()
        for level in range(depth, 0, -1):
            names = [GIT_FILE, OWN_FILE, *[".git"] * (level == depth)]
            rules, below = self.within(rules, str(chain[level]), names), str(chain[level - 1])
            sends = rules.own_rules_send(below, is_folder=True)
            if sends is False or (sends is None and rules.git_ignores(below, is_folder=True)):
                return self.without_dotenvs(IgnoreRules(repository=rules.repository))
        return rules

    def without_dotenvs(self, rules: IgnoreRules) -> IgnoreRules:
        """For an ignored folder that is sent all the same. Its dotenv files go only if they are named."""
        dotenvs = filter(None, (self._rule(line, 0) for line in _DOTENV_LINES))
        return rules._replace(git=(*dotenvs, *rules.git))

    def within(self, rules: IgnoreRules, folder: str, names: Collection[str]) -> IgnoreRules:
        """Adds the files of `folder`, which holds `names`."""
        own, git, repository = rules
        if ".git" in names:
            self.repositories.append(repository := Repository(folder))
            for path in repository.exclude_files():
                git = self._read(path, folder) + git
        if GIT_FILE in names:
            git = self._read(os.path.join(folder, GIT_FILE), folder) + git
        if OWN_FILE in names:
            own = self._read(os.path.join(folder, OWN_FILE), folder) + own
        return IgnoreRules(own, git, repository)

    def _read(self, path: str, folder: str) -> tuple[_Rule, ...]:
        if not os.path.isfile(path):
            return ()
        with open(path, "rb") as file:
            data = file.read(MAX_IGNORE_FILE_BYTES + 1)
        if len(data) > MAX_IGNORE_FILE_BYTES:
            raise InputError(f"{path} is over {MAX_IGNORE_FILE_BYTES >> 20} MiB. Use fewer, wider patterns.")
        start = len(folder.rstrip("/")) + 1
        lines = reversed(re.split(r"\r\n?|\n", decode_leniently(data)))
        return tuple(filter(None, (self._rule(line, start) for line in lines)))

    def _rule(self, line: str, start: int) -> _Rule | None:
        bare = line.rstrip(" ")
        line = bare + " " if bare.endswith("\\") and bare != line else bare
        glob = line.removeprefix("!").removesuffix("/")
        if not glob or line.startswith("#"):
            return None
        [regex] = self._used[glob] = self._cached.get(glob) or [_translate(glob)]
        if not regex:
            return None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # of a "[" within brackets
            pattern = re.compile(regex, re.S)
        fixed = re.split(r"[*?[\\]", glob.removeprefix("/"))[0]
        word = max(re.findall(r"[\w.-]+", re.split(r"[\\[]", glob)[0]), key=len, default="")
        is_anchored = "/" in glob
        return _Rule(
            pattern, line.startswith("!"), line.endswith("/"), start if is_anchored else None, fixed, word
        )


def _translate(glob: str) -> str:
    """Empty for a malformed pattern, which matches nothing in git too."""
    from pathspec import GitIgnoreSpec

    for name, members in _CLASSES.items():
        glob = glob.replace(name, members)
    glob = "/" + glob.removeprefix("/")
    glob += "/*" if glob.endswith("/**") else ""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            regex = GitIgnoreSpec.from_lines([glob + _END]).patterns[0].regex
    except (ValueError, re.error):
        return ""
    return str(regex.pattern) if regex else ""
