"""Turns requirements into a lock, in the standard form of pylock.toml."""

from __future__ import annotations

import contextlib
import glob
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import tomli_w
from packaging.utils import canonicalize_name

from tidemill.client.environments import uv_program
from tidemill.client.environments.declarations.commands import ParsedCommand
from tidemill.client.environments.declarations.indexes import Indexes
from tidemill.client.environments.declarations.project_files import ProjectFiles
from tidemill.client.environments.declarations.requirements import Requirements, RequirementsReader
from tidemill.client.environments.interpreters import PythonVersion
from tidemill.client.environments.locks import Lock, lock_document
from tidemill.client.environments.uv_program import NoSolutionError, ResolveError, StaleLockError, run_uv
from tidemill.common.formatting import some_of
from tidemill.inputs.toml_text import parse_toml
from tidemill.protocol.recipes import LOCAL, this_platform


class Resolver:
    """`scratch` is a private folder. Nothing is written in the project."""

    def __init__(self, files: ProjectFiles, indexes: Indexes, command: ParsedCommand, scratch: Path) -> None:
        self._files = files
        self._indexes = indexes
        self._command = command
        self._scratch = scratch
        self._output = scratch / "pylock.toml"
        self.notes: list[str] = []
        self.dynamic: set[Path] = set()  # projects whose needs only their build backend knows

    def resolve(self, requirements: Requirements, python: PythonVersion, target: str) -> Lock:
        """`target` is a platform, or LOCAL."""
        lock = None
        if requirements.lock and requirements.lock.suffix == ".lock":
            lock, requirements = self._export(requirements, python)
        elif requirements.lock:
            lock = Lock(self._files.toml(requirements.lock), requirements.lock.parent)
        if lock:
            lock.narrow(python.version, target)
        if requirements.forks:
            forks = Lock(lock_document(requirements.forks), self._scratch)
            forks.narrow(python.version, target, checks_wheels=False)
            chosen = {package["name"]: package["version"] for package in forks.packages}
            requirements = replace(requirements, preferences=requirements.preferences | chosen)
        if self._command.additions:
            requirements = self._with_additions(requirements, lock)
        if not lock or self._command.additions:
            with self._removing_new_metadata():
                lock = self._compile_uncached(requirements, python, target)
            lock.narrow(python.version, target)
            lock.keep_hashes(requirements.hashes)
            self._note_changed_pins(requirements, lock)
        for folder in lock.folders():
            self._is_dynamic(folder)
        return lock

    def _export(self, requirements: Requirements, python: PythonVersion) -> tuple[Lock | None, Requirements]:
        """No lock if uv.lock may be out of date. Its versions are then kept wherever they still fit."""
        words = ["export", "--format=pylock.toml", f"--output-file={self._output}", *self._command.choices]
        words += [f"--python={python.path}"] if python.path else []
        if requirements.is_standalone:
            words.append(f"--script={str(requirements.lock).removesuffix('.lock')}")
        folder, is_frozen = requirements.project or self._files.workdir, self._command.values("--frozen")
        try:
            with self._removing_new_metadata():
                run_uv(
                    [*words, "--frozen" if is_frozen else "--locked"], folder, self._indexes.lock_variables()
                )
            return self._read_output(), requirements
        except ResolveError as error:
            is_stale = isinstance(error, StaleLockError)
            if is_frozen or (is_stale and self._command.values("--locked")):
                raise
            picks_members = self._command.values("--package", "--all-packages")
            # Only `uv lock` can resolve a whole workspace.
            if is_stale and (picks_members or not requirements.arguments):
                raise ResolveError("it is out of date. Run `uv lock`.") from None
        run_uv([word for word in (*words, "--frozen") if not word.startswith("--python=")], folder)
        if is_stale:
            self.notes.append(
                f"{self._files.name(requirements.lock or '')} is out of date, so the job gets what is "
                "asked for now, at the locked versions where they still fit. Run `uv lock`."
            )
        lock = self._read_output()
        lock.narrow(python.version, this_platform(), checks_wheels=False)
        return None, replace(requirements, preferences=lock.versions(), is_pinned=not is_stale)

    def _with_additions(self, requirements: Requirements, lock: Lock | None) -> Requirements:
        added = replace(requirements, lines=[*requirements.lines], constraints=[*requirements.constraints])
        if lock:
            added.preferences, added.is_pinned = lock.versions(), False
            added.lines += [] if requirements.arguments else lock.as_requirements()
        reader = RequirementsReader(self._files, self._indexes, added)
        reader.read_lines(self._command.additions, self._files.workdir / "--with")
        return added

    def _compile_uncached(self, requirements: Requirements, python: PythonVersion, target: str) -> Lock:
        """uv remembers an index's listing, and what a setup.py said, even when either has changed."""
        try:
            lock = self._compile(requirements, python, target)
        except NoSolutionError:
            try:
                lock = self._compile(requirements, python, target, ["--refresh"])
            except ResolveError as again:
                raise ResolveError(f"{again}{self._refused_logins(requirements, python, target)}") from None
        names = [name for folder, name in lock.folders().items() if self._is_dynamic(folder)]
        if requirements.project and self._is_dynamic(requirements.project) and not names:
            return self._compile(requirements, python, target, ["--refresh"])
        refreshed = [f"--refresh-package={name}" for name in names]
        return self._compile(requirements, python, target, refreshed) if names else lock

    def _refused_logins(self, requirements: Requirements, python: PythonVersion, target: str) -> str:
        """With pip's rule for several indexes, uv passes in silence over one that refuses the login."""
        try:
            if self._indexes.settings.get("index-strategy", "").startswith("unsafe"):
                self._compile(requirements, python, target, ["--index-strategy=first-index"])
        except ResolveError as error:
            return uv_program.login_hints(error)
        return ""

    def _compile(
        self, requirements: Requirements, python: PythonVersion, target: str, options: Sequence[str] = ()
    ) -> Lock:
        inputs = {"requirements.in": requirements.lines, "constraints.in": requirements.constraints}
        for name, lines in inputs.items():
            (self._scratch / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        # uv keeps the versions in the file that it is about to replace.
        preferred = [{"name": name, "version": v} for name, v in requirements.preferences.items()]
        self._output.write_text(tomli_w.dumps(lock_document(preferred)), encoding="utf-8")
        words = ["pip", "compile", "--quiet", f"{self._scratch}/requirements.in", *requirements.arguments]
        words += [f"--constraints={self._scratch}/constraints.in", f"--output-file={self._output}", *options]
        words += [f"--python-version={python.version}", *([f"--python={python.path}"] if python.path else [])]
        words += [] if target == LOCAL else [f"--python-platform={uv_program.uv_platform(target)}"]
        words += [str(self._bind_to_indexes(requirements))] if requirements.from_index else []
        words += ["--no-index"] if self._indexes.is_off else []
        words += ["--no-deps"] if requirements.keeps_pins_alone and target in (LOCAL, this_platform()) else []
        try:
            run_uv(words, self._files.workdir, self._indexes.resolver_variables())
        except ResolveError as error:
            scratch_file = rf"[^\s`]*{re.escape(self._scratch.name)}/\w+\.in"
            raise type(error)(re.sub(scratch_file, lambda _: requirements.source, str(error))) from None
        return self._read_output()

    def _bind_to_indexes(self, requirements: Requirements) -> Path:
        """uv takes a package from one given index only if a pyproject.toml says so."""
        urls = list(dict.fromkeys(url for _, _, url in requirements.from_index))
        needs: list[str] = []
        sources: dict[str, list[dict[str, str]]] = {}
        for name, marker, url in requirements.from_index:
            needs.append(f"{name}; {marker}" if marker else name)
            source = {"index": f"source{urls.index(url)}"} | ({"marker": marker} if marker else {})
            if source not in sources.setdefault(name, []):
                sources[name].append(source)
        indexes = [
            {"name": f"source{number}", "url": self._indexes.with_login(url), "explicit": True}
            for number, url in enumerate(urls)
        ]
        project = {"name": "tidemill-sources", "version": "0", "dependencies": needs}
        path = self._scratch / "sources" / "pyproject.toml"
        path.parent.mkdir(exist_ok=True)
        document = {"project": project, "tool": {"uv": {"sources": sources, "index": indexes}}}
        path.write_text(tomli_w.dumps(document), encoding="utf-8")
        return path

    def _read_output(self) -> Lock:
        return Lock(parse_toml(self._output.read_text(encoding="utf-8"), "uv's lock"), self._scratch)

    def _is_dynamic(self, folder: Path) -> bool:
        project = self._files.pyproject(folder, "project")
        is_static = project and not any(key.endswith("dependencies") for key in project.get("dynamic", ()))
        if not (is_static or self._files.pyproject(folder, "tool", "poetry")):
            self.dynamic.add(folder)
        return folder in self.dynamic

    def _note_changed_pins(self, requirements: Requirements, lock: Lock) -> None:
        pins = {str(canonicalize_name(name)): version for name, version in requirements.preferences.items()}
        changed = [f"{name} {v}" for name, v in lock.versions().items() if pins.get(name) != v]
        if requirements.is_pinned and changed:
            self.notes.append(
                f"{requirements.source} does not cover pyproject.toml, so the job also gets "
                f"{some_of(changed)}. Lock it again."
            )

    @contextlib.contextmanager
    def _removing_new_metadata(self) -> Iterator[None]:
        """setuptools writes a folder of metadata in a project whenever it is asked what that needs."""

        def metadata_folders() -> set[str]:
            root = glob.escape(str(self._files.workdir))
            return {path for below in ("", "src/") for path in glob.glob(f"{root}/{below}*.egg-info")}

        before = metadata_folders()
        try:
            yield
        finally:
            for path in metadata_folders() - before:
                shutil.rmtree(path, ignore_errors=True)
