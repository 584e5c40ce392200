"""What only git knows of a repository: the files that it tracks, and where its other ignore files are."""

from __future__ import annotations

import os
import shutil
import subprocess
from functools import cached_property
from pathlib import Path

GIT_TIMEOUT_S = 60.0
# Set inside a git hook, where they would point every git command at the hook's repository.
_OTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


class Repository:
    def __init__(self, top: str) -> None:
        self.top = top
        self.problem = ""  # why git could not list its files

    @classmethod
    def around(cls, folder: Path) -> Repository | None:
        """The nearest that holds this resolved folder."""
        tops = (top for top in (folder, *folder.parents) if os.path.lexists(top / ".git"))
        return next((cls(str(top)) for top in tops), None)

    def exclude_files(self) -> list[str]:
        """The user's global one, and the repository's own, which ranks higher."""
        config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        users = self.git("config", "--path", "--get", "core.excludesFile")[0] or f"{config}/git/ignore"
        own = ".git/info/exclude"
        if not os.path.isdir(os.path.join(self.top, ".git")):  # a submodule or a linked work tree
            own = self.git("rev-parse", "--git-path", "info/exclude")[0] or own
        return [os.path.join(self.top, path) for path in (users, own)]

    def access_problem(self) -> str:
        """Why git cannot read it. To save a process, git is asked only where that is likely."""
        if shutil.which("git") and os.stat(self.top).st_uid == os.geteuid():
            return ""
        return self.git("rev-parse", "--git-dir")[1]

    def tracks(self, path: str) -> bool:
        """The file at this absolute path, or some file in that folder."""
        return path[len(self.top.rstrip("/")) + 1 :] in self._tracked

    @cached_property
    def _tracked(self) -> set[str]:
        listed, self.problem = self.git("ls-files", "-z")
        paths: set[str] = set()
        for path in listed.split("\0"):
            while path and path not in paths:
                paths.add(path)
                path = path.rpartition("/")[0]
        return paths

    def git(self, *arguments: str) -> tuple[str, str]:
        """What git printed, or else what went wrong."""
        env = {name: value for name, value in os.environ.items() if name not in _OTHER_REPOSITORY}
        env["GIT_CEILING_DIRECTORIES"] = os.path.dirname(self.top)
        try:
            done = subprocess.run(
                ["git", *arguments],
                cwd=self.top,
                env=env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=GIT_TIMEOUT_S,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return "", str(error)
        if done.returncode:
            return "", os.fsdecode(done.stderr).strip().partition("\n")[0]
        return os.fsdecode(done.stdout).removesuffix("\n"), ""
