"""A lock in the form of pylock.toml (PEP 751), narrowed to what one kind of node installs."""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import tomli_w
from packaging import markers, tags
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename

from tidemill.client.environments.declarations.indexes import local_path
from tidemill.client.environments.declarations.project_files import table
from tidemill.client.environments.uv_program import ResolveError
from tidemill.protocol.recipes import LOCAL, this_platform

_PLATFORM_TAGS = {
    "linux-x86_64": r"(many)?linux\w*_x86_64",
    "linux-aarch64": r"(many)?linux\w*_aarch64",
    "darwin-x86_64": r"macosx_\w+_(x86_64|intel|universal2?)",
    "darwin-aarch64": r"macosx_\w+_(arm64|universal2)",
}


class Lock:
    """`folder` is where its relative paths start."""

    def __init__(self, document: dict[str, Any], folder: Path) -> None:
        packages = document.get("packages", [])
        is_valid = isinstance(packages, list) and all("name" in table(package) for package in packages)
        if "lock-version" not in document or not is_valid:
            raise ResolveError("it is not a pylock.toml: that has a `lock-version`, and named `packages`")
        self.packages: list[dict[str, Any]] = copy.deepcopy(packages)
        self._groups = frozenset(document.get("default-groups", ()))
        self._folder = folder

    def narrow(self, python: str, target: str, *, checks_wheels: bool = True) -> None:
        """Raises ResolveError if a package has nothing that could be installed there."""
        platform = this_platform() if target == LOCAL else target
        facts = {**_marker_facts(python, platform), "extras": frozenset(), "dependency_groups": self._groups}
        self.packages = [package for package in self.packages if _applies(package, facts)]
        for package in self.packages if checks_wheels else ():
            package.pop("index", None)
            if "wheels" in package and target == LOCAL:  # only uv knows this machine's C library and Python
                package["wheels"] = [w for w in package["wheels"] if os.path.exists(self.on_disk(w) or "/")]
            elif "wheels" in package:
                package["wheels"] = [w for w in package["wheels"] if _fits(file_name(w), python, platform)]
                if not (package["wheels"] or "sdist" in package):
                    raise ResolveError(
                        f"{package['name']} {package.get('version', '')} is locked with no wheel for Python "
                        f"{python.rpartition('.')[0]} on {platform}, and no source distribution"
                    )

    def keep_hashes(self, hashes: dict[str, list[str]]) -> None:
        """Drops the files that the index gives another hash than those listed for their package."""
        allowed = {canonicalize_name(name): [None, *digests] for name, digests in hashes.items()}
        for package in self.packages:
            if not (digests := allowed.get(package["name"])):
                continue
            wheels = package.pop("wheels", ())
            if wheels := [wheel for wheel in wheels if table(wheel, "hashes").get("sha256") in digests]:
                package["wheels"] = wheels
            for kind in ("sdist", "archive"):
                if table(package, kind, "hashes").get("sha256") not in digests:
                    del package[kind]
            if not package.keys() & {"wheels", "sdist", "archive", "vcs", "directory"}:
                raise ResolveError(f"no file of {package['name']} has a hash that is listed for it")

    def drop(self, name: str) -> bool:
        """Whether it had this package from anywhere but a folder."""
        found = [p for p in self.packages if p["name"] == canonicalize_name(name) and "directory" not in p]
        self.packages = [package for package in self.packages if package not in found]
        return bool(found)

    def versions(self) -> dict[str, str]:
        """Of the packages that come from an index."""
        return {
            p["name"]: p["version"]
            for p in self.packages
            if "version" in p and ("wheels" in p or "sdist" in p)
        }

    def folders(self) -> dict[Path, str]:
        """The projects that are installed from a folder, each with its name."""
        local = [package for package in self.packages if "directory" in package]
        return {self._path(package["directory"]["path"]): package["name"] for package in local}

    def files(self) -> Iterator[dict[str, Any]]:
        """Each wheel, archive and repository, to be read or changed."""
        for package in self.packages:
            yield from package.get("wheels", ())
            yield from (package[kind] for kind in ("sdist", "archive", "vcs") if kind in package)

    def on_disk(self, file: dict[str, Any]) -> Path | None:
        path = file.get("path") or local_path(file.get("url", "").removeprefix("git+"))
        return self._path(path) if path and "commit-id" not in file else None

    def follows_a_branch(self) -> bool:
        """Whether resolving the same requirements again could find newer code under the same name."""
        direct = [
            package[kind] for package in self.packages for kind in ("vcs", "archive") if kind in package
        ]
        return any(
            not self.on_disk(file) and file.get("requested-revision") != file.get("commit-id", "")
            for file in direct
        )

    def as_requirements(self) -> list[str]:
        folders = [f"-e {folder.as_uri()}" for folder in self.folders()]
        direct = [f"{p['name']} @ {url}" for p in self.packages if (url := self._direct_url(p))]
        return [*self.versions(), *folders, *direct]

    def _direct_url(self, package: dict[str, Any]) -> str:
        if "vcs" in package:
            return "{type}+{url}@{commit-id}".format_map(package["vcs"])
        path = self.on_disk(table(package, "archive"))
        return path.as_uri() if path else str(table(package, "archive").get("url", ""))

    def _path(self, path: str) -> Path:
        return Path(os.path.realpath(self._folder / path))

    def to_text(self) -> str:
        """Without the folders. Empty if nothing else is in it."""
        packages = [package for package in self.packages if "directory" not in package]
        return tomli_w.dumps(lock_document(packages)) if packages else ""


def lock_document(packages: list[dict[str, Any]]) -> dict[str, Any]:
    return {"lock-version": "1.0", "created-by": "tidemill", "packages": packages}


def file_name(file: dict[str, Any]) -> str:
    return str(file.get("name") or os.path.basename(file.get("path") or unquote(urlsplit(file["url"]).path)))


def _marker_facts(python: str, platform: str) -> dict[str, Any]:
    system, _, machine = platform.partition("-")
    return {
        "implementation_name": "cpython",
        "implementation_version": python,
        "platform_machine": "arm64" if platform == "darwin-aarch64" else machine,
        "platform_python_implementation": "CPython",
        "platform_system": system.title(),
        "python_full_version": python,
        "python_version": python.rpartition(".")[0],
        "sys_platform": system,
    }


def _applies(package: dict[str, Any], facts: dict[str, Any]) -> bool:
    """A marker that only the node can judge stays in the package."""
    marker = package.get("marker", "")
    if not marker or re.search("platform_(release|version)", marker):
        return True
    try:
        return markers.Marker(package.pop("marker")).evaluate(facts, "lock_file")
    except (ValueError, KeyError) as error:
        raise ResolveError(f"the marker of {package['name']} is not valid: {error}") from None


def _fits(name: str, python: str, platform: str) -> bool:
    try:
        own = parse_wheel_filename(name)[3]
    except InvalidWheelFilename:
        return True  # uv will judge it
    version = tuple(map(int, python.split(".")[:2]))
    interpreter = "cp{}{}".format(*version)
    platforms = [
        tag.platform for tag in own if re.fullmatch(_PLATFORM_TAGS.get(platform, ".*"), tag.platform)
    ]
    if not platforms and all(tag.platform != "any" for tag in own):
        return False
    platforms = platforms or ["none"]
    fitting = (
        *tags.cpython_tags(version, [interpreter], platforms),
        *tags.compatible_tags(version, interpreter, platforms),
    )
    return not own.isdisjoint(fitting)
