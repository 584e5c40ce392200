"""What a build depends on that access times do not show: variables, files elsewhere, and files not opened."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
from collections.abc import Iterable

from tidemill.agent.builds.file_tracing import ARCHIVE_SUFFIXES, COMPILED_SUFFIXES, SourceFolder

MAX_SCRIPT_BYTES = 1 << 20
MAX_SCRIPTS = 200
COMPILER_VARIABLES = (
    *("CC", "CXX", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "RUSTFLAGS", "CMAKE_ARGS"),
    *("CUDA_HOME", "FORCE_CUDA", "TORCH_CUDA_ARCH_LIST"),
)
_INSTALLER_VARIABLES = (
    *("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS", "PIP_CONSTRAINT", "PYENV_VERSION"),
    *("UV_DEFAULT_INDEX", "UV_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS", "UV_CONSTRAINT"),
)
# These differ from one job or shell to the next, and a setup is not for one job.
_PER_JOB_VARIABLES = re.compile(r"(TIDEMILL|MASTER|PET)_\w+|(OLD)?PWD|SHLVL|_|TMPDIR|CUDA_VISIBLE_DEVICES")
_VARIABLE = re.compile(r"""(?:\$[{(]?|(?:environ(?:\.get)?|getenv)\s*[(\[]\s*\\?["'])([A-Za-z_]\w*)""")
_MAKEFILES = ("Makefile", "makefile", "GNUmakefile", "build.ninja")
_SCRIPT_SUFFIXES = (".sh", ".bash", ".mk", ".txt", ".in")
_INSTALLED_SUFFIXES = (*_SCRIPT_SUFFIXES, *ARCHIVE_SUFFIXES, ".py", ".toml", ".yml", ".yaml", ".lock")


def named_files(sources: SourceFolder, setup: str) -> list[str]:
    """Where reads cannot be seen: those that the setup names, and those that its scripts name in turn."""
    found: list[str] = []
    texts = [("", setup)]
    while texts and len(found) < MAX_SCRIPTS:
        folder, text = texts.pop()
        for path in {
            posixpath.normpath(posixpath.join(top, p)) for p in _paths(text) for top in ("", folder)
        }:
            if path not in found and not path.startswith(("/", "..")) and sources.content(path):
                found.append(path)
                if path.endswith(_SCRIPT_SUFFIXES):
                    texts.append((posixpath.dirname(path), _read_start(f"{sources.folder}/{path}")))
    return found


class SetupScripts:
    """A setup's text, with the scripts and requirements files among those that it read."""

    def __init__(self, sources: SourceFolder, setup: str, read: Iterable[str]) -> None:
        self._sources = sources
        self._setup = setup
        named = _paths(setup)
        paths = [
            path
            for path in sorted(set(read))
            if posixpath.basename(path) in (*_MAKEFILES, "setup.py")
            or path.endswith(_SCRIPT_SUFFIXES)
            or (path in named and not path.endswith(ARCHIVE_SUFFIXES))
        ]
        self._texts = {path: _read_start(f"{sources.folder}/{path}") for path in paths[:MAX_SCRIPTS]}
        self._shell = "\n".join(
            [setup, *(text for path, text in self._texts.items() if path.endswith((".sh", ".bash")))]
        )

    def variables(self) -> list[str]:
        """Each with its dollar sign."""
        named = {name for text in (self._setup, *self._texts.values()) for name in _VARIABLE.findall(text)}
        named |= {*COMPILER_VARIABLES, *(_INSTALLER_VARIABLES if self._setup else ())}
        return [f"${name}" for name in sorted(named) if not _PER_JOB_VARIABLES.fullmatch(name)]

    def looked_for(self) -> list[str]:
        """The files that the setup names, and the absent ones that its scripts may have tested for."""
        absent = [path for path in _paths(self._shell) if not self._sources.content(path)]
        return [path for path in (*_paths(self._setup), *absent) if not path.startswith(("/", "..", "~"))]

    def patterns(self) -> list[str]:
        """For names at the top of the working copy, whose listing says little: outputs come and go there."""
        typed = [path for path in _paths(self._shell) if "*" in path and "/" not in path and path != "*"]
        return [*typed, *(f"*{suffix}" for suffix in ARCHIVE_SUFFIXES)]

    def compared_by_time(self) -> list[str]:
        """make and setuptools do not open a source whose target is newer."""
        files = []
        for path, text in self._texts.items():
            folder, name = posixpath.split(path)
            if name in _MAKEFILES or (name == "setup.py" and "build_ext" in self._shell):
                rules = "" if name == "setup.py" else " ".join(re.findall(r"(?m)^[^\t#].*?[:=](.*)", text))
                files += [posixpath.normpath(posixpath.join(folder, each)) for each in _paths(rules)]
                below = self._sources.all_below(folder or ".")[0]
                files += [each for each in below if each.endswith(COMPILED_SUFFIXES) and each[-5:] != ".toml"]
        return [path for path in files if not path.startswith(("/", ".."))]

    def elsewhere(self) -> list[str]:
        """The scripts, requirements files, packages and folders of packages that they name by path."""
        found = []
        for text in (self._setup, *self._texts.values()):
            text = re.sub(r"\$\{?(\w+)\}?", lambda m: self._sources.settings.get(f"${m[1]}", "$"), text)
            links = re.findall(r"""(?:\s-f|^-f|--find-links)[\s="']+([^\s"']+)""", text, re.MULTILINE)
            places = [path for path in _paths(text) if path.endswith(_INSTALLED_SUFFIXES)]
            for place in (*places, *(path for link in links for path in _paths(link))):
                if place.startswith(("/", "..", "~")):
                    found.append(
                        os.path.abspath(os.path.join(self._sources.folder, os.path.expanduser(place)))
                    )
        return found


def _paths(text: str) -> set[str]:
    text = re.sub(r"\w+://\S+", " ", text.replace("file://", " "))  # an address may hold a login
    words = re.findall(r"[\w./+@*~-]+", re.sub(r"\$\{?PWD\}?", ".", text))
    return {posixpath.normpath(word) for word in words}


def _read_start(path: str) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        content = file.read(MAX_SCRIPT_BYTES)
        return "" if b"\0" in content else os.fsdecode(content)
    return ""
