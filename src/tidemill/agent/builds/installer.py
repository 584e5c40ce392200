"""Runs uv and micromamba for one recipe."""

from __future__ import annotations

import asyncio
import os
import shlex
import shutil
import sys
from collections.abc import Awaitable, Callable, Sequence

from tidemill.agent.attempts import setups
from tidemill.agent.builds import relocation
from tidemill.agent.builds.cache import Build
from tidemill.agent.context import NodeContext
from tidemill.agent.layout import short_hash
from tidemill.agent.system.system_packages import add_compiler, has_compiler
from tidemill.common.filesystem import remove_tree
from tidemill.files.extract import extract
from tidemill.files.manifest import read_manifest
from tidemill.protocol import recipes
from tidemill.protocol.messages import Start
from tidemill.protocol.recipes import Project, Recipe

# Runs a command with these variables added, its output going to the job's stderr.
Run = Callable[[Sequence[str], dict[str, str]], Awaitable[int]]
Say = Callable[[str], None]  # adds a line to the job's stderr

_NOT_FROM_ACTIVATION = ("PATH", "PWD", "OLDPWD", "SHLVL", "_", "PS1")
# Writes the variables to $1, before and after the scripts that conda's packages bring.
_ACTIVATE = """
env -0 > "$1/before"
export CONDA_PREFIX="$0" PATH="$0/bin:$PATH"
for script in "$0"/etc/conda/activate.d/*.sh; do [ ! -f "$script" ] || . "$script"; done
env -0 > "$1/after"
"""
_POETRY = """#!/bin/sh
[ "$1" = run ] && shift && exec "$@"
echo "tidemill: this job's environment is already built, so only \\`poetry run\\` works here" >&2
exit 127
"""


class BuildError(Exception):
    """The message completes "its setup failed: "."""

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class Installer:
    def __init__(self, start: Start, recipe: Recipe, context: NodeContext, run: Run, say: Say) -> None:
        self._recipe = recipe
        self._context = context
        self._run = run
        self._say = say
        self._downloads = f"{context.builds.downloads}/{short_hash(start.user)}"
        # Decided now, as another job may add one while this one's build fails.
        self._may_add_compiler = context.is_disposable and not start.image and not has_compiler()
        self.uv = recipe.uv

    async def unpack_tools(self) -> None:
        self.uv = await self._tool("uv", self._recipe.uv)

    async def _tool(self, name: str, place: str) -> str:
        if place.startswith("/"):
            return place
        folder = f"{self._context.builds.tools}/{place}"
        async with self._context.locks[folder]:
            if not os.path.exists(f"{folder}/{name}"):
                await self.unpack(place, folder)
        return f"{folder}/{name}"

    async def unpack(self, manifest: str, folder: str) -> None:
        blobs = self._context.storage.blobs
        tree = await asyncio.to_thread(read_manifest, blobs, manifest)
        await asyncio.to_thread(extract, tree.entries, blobs.chunks, folder, verify=False)

    def variables(self, build: Build) -> dict[str, str]:
        """For uv and pip, also when a setup or the job runs them. None of them is a secret."""
        variables = {
            name: value.replace("{files}", build.extras) for name, value in self._recipe.variables.items()
        }
        if self._recipe.has_submitters_files:
            return variables
        variables["UV_CONFIG_FILE"] = f"{build.extras}/{recipes.UV_CONFIG}"
        variables["UV_CACHE_DIR"] = f"{self._downloads}/uv"
        variables["UV_PYTHON_INSTALL_DIR"] = self._context.builds.pythons
        variables["CONDA_PKGS_DIRS"] = f"{self._downloads}/conda"
        return variables

    async def _uv(self, build: Build, *words: str, variables: dict[str, str] | None = None) -> int:
        options = ["--config-file", f"{build.extras}/{recipes.UV_CONFIG}", "--no-progress", "--color=never"]
        return await self._run([self.uv, *words, *options], {**self.variables(build), **(variables or {})})

    async def _install(
        self, build: Build, *words: str, may_compile: bool, variables: dict[str, str] | None = None
    ) -> int:
        exit_code = await self._uv(build, "pip", "install", *words, variables=variables)
        needs_compiler = exit_code and may_compile and self._may_add_compiler
        if needs_compiler and await add_compiler(self._context, self._say):
            return await self._uv(build, "pip", "install", *words, variables=variables)
        return exit_code

    async def make_prefix(self, build: Build) -> None:
        await self.unpack(self._recipe.files, build.extras)
        if self._recipe.micromamba:
            await self._make_conda_prefix(build)
        else:
            await self._make_venv(build)

    async def install_dependencies(self, build: Build, options: Sequence[str]) -> None:
        recipe, lock = self._recipe, f"{build.extras}/{recipes.LOCK}"
        if os.path.exists(lock):
            words = "--preview-features=pylock", "--python", build.folder, "-r", lock
            if exit_code := await self._install(build, *words, *options, may_compile=_lacks_wheels(lock)):
                raise BuildError(f"the packages of {recipe.source} could not be installed", exit_code)
        await asyncio.to_thread(remove_tree, f"{build.extras}/{recipes.PACKAGES}")

    async def _make_venv(self, build: Build) -> None:
        python = self._recipe.python
        if exit_code := await self._uv(build, "venv", "--quiet", "--no-project", "-p", python, build.folder):
            own = f"{sys.version_info.major}.{sys.version_info.minor}"
            version = python.partition(",")[0].strip("=.*")
            raise BuildError(
                f"this node has no Python {version} that fits, and could not get one. For its Python {own}, "
                f"write {own} in the project's .python-version; or set UV_PYTHON_INSTALL_MIRROR",
                exit_code,
            )

    async def _make_conda_prefix(self, build: Build) -> None:
        micromamba = await self._tool("micromamba", self._recipe.micromamba)
        options = ["--yes", "--no-rc", "--root-prefix", f"{self._downloads}/mamba", "--prefix", build.folder]
        command = [micromamba, "create", *options, "--file", f"{build.extras}/{recipes.CONDA_LOCK}"]
        # It would list each environment in ~/.conda, long after this one is gone.
        if exit_code := await self._run(command, {**self.variables(build), "HOME": build.extras}):
            raise BuildError(f"the packages of {self._recipe.source} could not be installed", exit_code)
        os.makedirs(f"{build.folder}/bin", exist_ok=True)
        shell = shutil.which("bash") or "/bin/sh"
        if exit_code := await self._run([shell, "-c", _ACTIVATE, build.folder, build.extras], {}):
            raise BuildError("its conda environment could not be activated", exit_code)
        before, after = (_take_variables(f"{build.extras}/{name}") for name in ("before", "after"))
        build.variables = {
            name: value
            for name, value in after.items()
            if before.get(name) != value and name not in _NOT_FROM_ACTIVATION
        } | self._recipe.exports

    async def install_project(
        self, project: Project, folder: str, base: Build, venv: str, *, may_compile: bool
    ) -> None:
        words = ["--quiet", "--no-deps", "--no-sources", "--python", venv, "--editable", folder]
        words.append("--reinstall")  # or uv would take an earlier build, from the same folder, for current
        if exit_code := await self._install(
            base, *words, may_compile=may_compile, variables=project.variables
        ):
            raise BuildError(f"the project in {project.path} could not be installed", exit_code)

    def add_commands(self, prefix: str) -> None:
        """`uv`, `poetry run`, and a `pip` that fetches pip when it is first used."""
        if not os.path.lexists(f"{prefix}/bin/uv"):
            os.symlink(self.uv, f"{prefix}/bin/uv")
        if self._recipe.source == "poetry.lock" and not os.path.lexists(f"{prefix}/bin/poetry"):
            relocation.write_file(f"{prefix}/bin/poetry", _POETRY, 0o755)
        uv = f"{shlex.quote(self.uv)} pip"
        script = setups.pip_script(f'{uv} install -q -p "$python" pip 2>/dev/null || exec {uv} "$@"')
        for name in ("pip", "pip3") if relocation.site_packages(prefix) else ():
            if not os.path.lexists(f"{prefix}/bin/{name}"):
                relocation.write_file(f"{prefix}/bin/{name}", script, 0o755)


def _lacks_wheels(lock: str) -> bool:
    """Whether a package of it comes as source. The node's Python may be too old to read TOML."""
    with open(lock, "rb") as file:
        packages = file.read().split(b"[[packages]]")
    return any(b'.whl"' not in package for package in packages[1:] or packages)


def _take_variables(path: str) -> dict[str, str]:
    with open(path, "rb") as file:
        pairs = [os.fsdecode(pair).partition("=") for pair in file.read().split(b"\0") if pair]
    os.unlink(path)
    return {name: value for name, _, value in pairs}
