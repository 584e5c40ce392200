"""Resolves one source into a recipe for each kind of node."""

from __future__ import annotations

import hashlib
import os
import re
from dataclasses import replace
from pathlib import Path

import tomli_w
from packaging.utils import canonicalize_name

from tidemill.client.environments.bundles import Bundles
from tidemill.client.environments.declarations import projects
from tidemill.client.environments.declarations.commands import ParsedCommand
from tidemill.client.environments.declarations.indexes import Indexes, without_logins
from tidemill.client.environments.declarations.project_files import ProjectFiles, table
from tidemill.client.environments.declarations.requirements import Requirements, package_name
from tidemill.client.environments.interpreters import PythonVersion, choose_python
from tidemill.client.environments.locks import Lock, file_name
from tidemill.client.environments.resolver import Resolver
from tidemill.client.environments.uv_program import ResolveError
from tidemill.config.home import Home
from tidemill.files.blobs import file_digest
from tidemill.protocol import recipes
from tidemill.protocol.recipes import LOCAL, Project, Recipe

# Of the wheels in a --find-links folder, those that a build could need, such as setuptools, are small.
MAX_LINK_BYTES = 8 << 20
MAX_ALL_LINKS_BYTES = 64 << 20


class RecipeMaker:
    def __init__(
        self, files: ProjectFiles, indexes: Indexes, command: ParsedCommand, home: Home, scratch: Path
    ) -> None:
        self._files = files
        self._indexes = indexes
        self._command = command
        self._home = home
        self._scratch = scratch
        self.resolver = Resolver(files, indexes, command, scratch)
        # These cover all the recipes made so far.
        self.bundles = Bundles()
        self.versions: dict[str, str] = {}
        self.origins: set[str] = set()  # the hosts that packages come from
        self.python = ""
        self.may_drift = False  # the same files could resolve to newer code

    def make(self, requirements: Requirements, target: str, *, needs_uv: bool, has_gpus: bool) -> Recipe:
        """Raises ResolveError."""
        content: dict[str, bytes | Path] = {}
        recipe = Recipe(source=requirements.source, has_submitters_files=target == LOCAL)
        if requirements.conda:
            exports = requirements.conda.variables
            requirements, python, micromamba = self._solve_conda(requirements, target, content, has_gpus)
            recipe = replace(recipe, micromamba=micromamba, exports=exports)
        else:
            python = choose_python(self._files, self._command, requirements.requires_python)
        stamps: list[str] = []
        if python:
            lock = self.resolver.resolve(requirements, python, target)
            self.python = python.minor
            self.versions |= lock.versions()
            self.may_drift |= not requirements.lock and lock.follows_a_branch()
            self.may_drift |= any(line.startswith(("-r ", "-c ")) for line in requirements.lines)
            recipe = replace(recipe, projects=self._projects(lock, requirements))
            stamps = self._add_lock(lock, target, content)
            version = python.path if target == LOCAL and python.path else python.request
            stamps.append(self._files.seen.get(version, ""))
            recipe = replace(recipe, python=version)
        variables = self._add_settings(target, content)
        if needs_uv:
            from tidemill.client.environments.tools import uv_for

            program = uv_for(target, self._home, self._indexes)
            recipe = replace(recipe, uv=self.bundles.add({"uv": program}, are_programs=True))
        manifest = self.bundles.add(content)
        key = hashlib.sha256(repr((manifest, recipe.python, recipe.exports, stamps)).encode()).hexdigest()
        recipe = replace(recipe, launcher_words=self._command.launcher_words, launcher=self._command.launcher)
        recipe = replace(recipe, has_isolated_builds=self._indexes.isolates_builds())
        return replace(recipe, key=key, files=manifest, variables=variables)

    def _solve_conda(
        self, requirements: Requirements, target: str, content: dict[str, bytes | Path], has_gpus: bool
    ) -> tuple[Requirements, PythonVersion | None, str]:
        """Returns what is left for uv, the Python that conda brings, and the node's micromamba."""
        from tidemill.client.environments import conda, tools

        assert requirements.conda
        specs = [*requirements.conda.specs, *(["python"] if requirements.lines else [])]
        needs = replace(requirements.conda, specs=specs)
        own = tools.micromamba_for(recipes.this_platform(), self._home, self._indexes)
        solved = conda.solve(needs, target, own, self._scratch, has_gpus=has_gpus)
        content[recipes.CONDA_LOCK] = solved.text.encode()
        # What conda installs is not installed again, unless the pip section names it too.
        named = {canonicalize_name(package_name(line)) for line in requirements.lines}
        excluded = self._scratch / "excluded.in"
        excluded.write_text("".join(f"{name}\n" for name in solved.provided if name not in named))
        left = replace(requirements, arguments=[*requirements.arguments, f"--excludes={excluded}"])
        python = PythonVersion(solved.python) if solved.python else None
        if target == LOCAL:
            return left, python, str(own)
        program = tools.micromamba_for(target, self._home, self._indexes)
        return left, python, self.bundles.add({"micromamba": program}, are_programs=True)

    def _add_lock(self, lock: Lock, target: str, content: dict[str, bytes | Path]) -> list[str]:
        """Returns the fingerprints of the files that stay where they are."""
        stamps = []
        for file in lock.files():
            path = lock.on_disk(file)
            if path is None:
                if origin := re.match(r"https?://[^/]+/", file.get("url", "")):
                    self.origins.add(self._indexes.address(origin[0]))
                    file["url"] = without_logins(file["url"])
                continue
            name = file_name(file)
            file.pop("url", None)
            self._files.note(path)
            locked = table(file, "hashes").get("sha256")
            if locked and path.is_file() and file_digest(path) != locked:
                raise ResolveError(
                    f"{self._files.name(path)} has changed since it was locked. Lock it again."
                )
            if target == LOCAL and path.is_file() and not path.is_relative_to(self._files.workdir):
                file["path"] = str(path)
                stamps.append(self._files.seen[str(path)])
            else:
                file["path"] = f"{recipes.PACKAGES}/{name}"
                content[file["path"]] = path
        if text := lock.to_text():
            content[recipes.LOCK] = text.encode()
        return stamps

    def _add_settings(self, target: str, content: dict[str, bytes | Path]) -> dict[str, str]:
        indexes, has_submitters_files = self._indexes, target == LOCAL
        variables = indexes.node_variables(has_submitters_files)
        room_bytes, has_links = MAX_ALL_LINKS_BYTES, False
        for folder in filter(os.path.isdir, indexes.links):
            for path in sorted(self._files.note(folder).glob("*.whl")):
                if not has_submitters_files and (size_bytes := path.stat().st_size) <= min(
                    MAX_LINK_BYTES, room_bytes
                ):
                    content[f"{recipes.LINKS}/{path.name}"] = path
                    room_bytes, has_links = room_bytes - size_bytes, True
        if has_links:
            variables["PIP_FIND_LINKS"] = f"{{files}}/{recipes.LINKS}"
        if indexes.certificates and self._files.has(indexes.certificates):
            content[recipes.CERTIFICATES] = self._files.note(indexes.certificates)
            names = ("SSL_CERT_FILE", "PIP_CERT", "MAMBA_SSL_VERIFY")
            variables |= dict.fromkeys(names, f"{{files}}/{recipes.CERTIFICATES}")
        indexes.add_netrc_logins(sorted(self.origins))
        config = indexes.node_config(has_submitters_files, [recipes.LINKS] * has_links)
        content[recipes.UV_CONFIG] = tomli_w.dumps(config).encode()
        return variables

    def _projects(self, lock: Lock, requirements: Requirements) -> list[Project]:
        """Those outside the workdir have absolute paths, and the planner gives them their snapshots."""
        files, own = self._files, (requirements.project or self._files.workdir).resolve()
        is_optional = dict.fromkeys(lock.folders(), False)
        if own not in is_optional and not requirements.is_standalone and projects.may_be_package(files, own):
            # `pip freeze` lists the project itself, at a version or a commit that is not the one submitted.
            is_listed = lock.drop(projects.name_of(files, own))
            is_optional[own] = not (is_listed or (requirements.project and projects.is_package(files, own)))
        found = []
        for folder, optional in is_optional.items():
            name = projects.version_variable(files, folder)
            variables = {name: ""} if name else {}
            found.append(Project(files.name(folder), is_optional=optional, variables=variables))
        return found
