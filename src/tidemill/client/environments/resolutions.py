"""Resolves a job's environment, or takes the last answer while nothing that it was read from has changed."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from tidemill.client import blobs
from tidemill.client.connection import Connection
from tidemill.client.environments.bundles import Bundles
from tidemill.client.environments.declarations.commands import read_command
from tidemill.client.environments.declarations.indexes import Indexes
from tidemill.client.environments.declarations.project_files import ProjectFiles, fingerprint
from tidemill.client.environments.declarations.requirements import Requirements
from tidemill.client.environments.declarations.sources import find_source, read_source, script_block
from tidemill.client.folder_cache import FolderCache
from tidemill.client.snapshots.snapshot import Snapshot
from tidemill.common.call_names import CALL_VARIABLE
from tidemill.engines.settings import OWNER_VARIABLE
from tidemill.model.errors import InputError
from tidemill.model.spec import JobSpec
from tidemill.protocol import recipes
from tidemill.protocol.recipes import LOCAL
from tidemill.version import __version__

if TYPE_CHECKING:
    from tidemill.client.environments.active import ActiveEnvironment

# Set in a job that is to have the submitter's Python and packages, as an Executor's call has.
OWN_PYTHON_VARIABLE = "TIDEMILL_OWN_PYTHON"
MAX_REMEMBERED = 16  # for each workdir
_SETTING_PREFIXES = ("UV_", "PIP_", "CONDA", "MAMBA", "POETRY_", "PYENV_", "XDG_CONFIG", "SSL_CERT")
_SETTINGS = ("PATH", "VIRTUAL_ENV", "HOME", "NETRC", "PYTHONPATH")
_ARCHS = {"x86_64": "x86_64", "aarch64": "arm64"}
_UNKNOWN = "unknown"  # in place of a snapshot's digest, so that the answer is never reused


@dataclass
class Resolved:
    plan: str = ""
    notes: list[str] = field(default_factory=list)
    archs: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)  # kept for the next time, where they still fit
    # It holds while these do.
    files: dict[str, str] = field(default_factory=dict)
    blobs: list[str] = field(default_factory=list)
    needs: str = ""  # a hash of the requirements and the indexes
    inputs: str = ""  # and one of the other settings
    snapshot: str = ""  # set if any file of the workdir could bear on it
    origins: list[str] = field(default_factory=list)
    logins: list[str] = field(default_factory=list)  # the addresses that have one


class Resolution:
    def __init__(
        self,
        spec: JobSpec,
        snapshot: Snapshot | None,
        connection: Connection,
        bundles: Bundles,
        on_resolving: Callable[[str], None],
    ) -> None:
        self._spec = spec
        self._has_gpus = bool(spec.need.milligpus)
        self._snapshot = snapshot
        self._snapshot_digest = snapshot.digest if snapshot else _UNKNOWN
        self._connection = connection
        self._bundles = bundles
        self._on_resolving = on_resolving
        # A job with no workdir can still have the active environment's packages.
        workdir = Path(spec.workdir) if spec.workdir else connection.home.ensure().path / "empty"
        workdir.mkdir(exist_ok=True)
        self._files = ProjectFiles(workdir.resolve())
        self._command = read_command(spec, self._files.workdir)
        self._indexes = Indexes(self._files)
        # A Dask cluster's workers and an Executor's calls must match the running script, whatever a file or
        # the PATH says.
        self._is_call = CALL_VARIABLE in spec.env or OWN_PYTHON_VARIABLE in spec.env
        is_unstated = spec.environment == "auto" or not (spec.environment or spec.setup)
        follows_script = (OWNER_VARIABLE in spec.env or self._is_call) and is_unstated
        self._script_python = sys.executable if follows_script else ""
        if follows_script or self._is_call:
            self._command.python = sys.executable

    @property
    def credentials(self) -> dict[str, str]:
        return self._indexes.secret_variables()

    def resolve(self, targets: list[str], uv_platform: str) -> Resolved:
        files, command = self._files, self._command
        command.check_options()
        self._indexes.take_options(command.values)
        source = "" if self._script_python else self._named_source() or find_source(files, command)
        requirements = read_source(source, files, self._indexes, command) if source else None
        cache = FolderCache(self._connection.home, "environments", files.workdir)
        rows, key = cache.load(), _hash(__version__, source, targets, command.options)
        last = Resolved(**rows.pop(key, [{}])[0])
        settings = {n: v for n, v in os.environ.items() if n.startswith(_SETTING_PREFIXES) or n in _SETTINGS}
        inputs = _hash(
            (sorted(settings.items()), uv_platform, self._spec.archs),
            (replace(command, script="", program=""), self._has_gpus, self._spec.environment),
            script_block(files.workdir, source) if source == command.script or source.endswith(".py") else "",
            self.credentials,  # so that a wrong login shows at submit
            "" if source else (self._spec.command, self._spec.engine, bool(self._spec.setup)),
        )
        needs = _hash(requirements, self._indexes.addresses(), self._indexes.is_off)
        is_unedited = last.needs == needs and all(fingerprint(p) == seen for p, seen in last.files.items())
        if is_unedited and last.inputs == inputs and self._holds(last):
            return last
        versions = last.versions if is_unedited else {}
        resolved = self._resolve_uncached(requirements, targets, uv_platform, versions)
        resolved.needs, resolved.inputs = needs, inputs
        rows[key] = [asdict(resolved)]
        cache.save(dict(list(rows.items())[-MAX_REMEMBERED:]))
        return resolved

    def _named_source(self) -> str:
        typed, workdir = self._spec.environment, self._files.workdir
        if typed in ("", "auto"):
            return ""
        for path in (workdir / typed, Path(os.path.expanduser(typed)).absolute()):
            if self._files.has(path):
                return self._files.name(self._files.note(path))
        raise InputError(f"--environment: there is no file {workdir / typed}. Give auto, none or a file.")

    def _holds(self, last: Resolved) -> bool:
        if last.snapshot not in ("", self._snapshot and self._snapshot.digest):
            return False
        self._indexes.add_netrc_logins(last.origins)
        return sorted(self._indexes.logins) == last.logins and not blobs.missing(self._connection, last.blobs)

    def _resolve_uncached(
        self,
        requirements: Requirements | None,
        targets: list[str],
        uv_platform: str,
        versions: dict[str, str],
    ) -> Resolved:
        active, resolved = None, Resolved()
        is_unlisted = requirements is None
        if is_unlisted:
            requirements, active = self._without_listing()
        if active:
            targets = [target for target in targets if target != LOCAL]  # there it is simply used
        if requirements and targets:
            self._on_resolving(requirements.source)
            requirements.preferences = requirements.preferences or versions
            resolved = self._make_recipes(requirements, active, targets, uv_platform)
        elif self._spec.environment:
            resolved.notes.append(
                "environment: nothing is built, as the project lists no packages; "
                + ("the job has those of your active environment" if not targets else "see --environment")
            )
        if is_unlisted and not resolved.snapshot and not self._is_call:
            resolved.snapshot = self._snapshot_digest
        resolved.files, resolved.logins = self._files.seen, sorted(self._indexes.logins)
        return resolved

    def _without_listing(self) -> tuple[Requirements | None, ActiveEnvironment | None]:
        from tidemill.client.environments.active import ActiveEnvironment

        files, active = self._files, ActiveEnvironment(self._files, self._script_python)
        if files.has("setup.py") and not self._script_python and not active.has_project(files.workdir):
            return read_source("setup.py", files, self._indexes, self._command), None
        if self._command.additions:
            return Requirements("the options of `uv run`", is_standalone=True), None
        paths = self._snapshot.manifest.by_path if self._snapshot else os.listdir(files.workdir)
        spec = self._spec
        # With a setup, the user has already said where the packages come from.
        if spec.environment or (
            not spec.setup and (spec.engine or self._is_call or active.is_used_by(spec, paths))
        ):
            found = active.requirements(self._indexes, is_this_platform=True) if active.packages else None
            return found, active
        return None, None

    def _make_recipes(
        self,
        requirements: Requirements,
        active: ActiveEnvironment | None,
        targets: list[str],
        uv_platform: str,
    ) -> Resolved:
        import tempfile

        from tidemill.client.environments.recipes import RecipeMaker
        from tidemill.client.environments.uv_program import ResolveError

        made, failures = {}, {}
        with tempfile.TemporaryDirectory() as scratch:
            maker = RecipeMaker(
                self._files, self._indexes, self._command, self._connection.home, Path(scratch)
            )
            for target in targets:
                needs, needs_uv = requirements, target not in (LOCAL, uv_platform)
                if active and target != recipes.this_platform():
                    needs = active.requirements(self._indexes, is_this_platform=False)
                try:
                    made[target] = maker.make(needs, target, needs_uv=needs_uv, has_gpus=self._has_gpus)
                except ResolveError as error:
                    failures[target] = error
        resolved = Resolved(recipes.dump_plan(made), archs=_archs_left(made, failures))
        if failures and not resolved.archs:
            target, reason = next(iter(failures.items()))
            raise InputError(
                f"The environment cannot be resolved from {requirements.source}"
                f"{'' if target == LOCAL else f' for {target}'}:\n{reason}\n"
                "Correct that, or give --environment another file, or none."
            )
        self._bundles.uploads.update(maker.bundles.uploads)
        resolved.blobs = list(maker.bundles.uploads)
        python = f", with Python {maker.python}" if maker.python else ""
        resolved.notes = [f"environment: {requirements.source}{python}", *dict.fromkeys(maker.resolver.notes)]
        resolved.notes += [
            f"the job will not run on {target}, for which it cannot be resolved" for target in failures
        ]
        resolved.versions, resolved.origins = maker.versions, sorted(maker.origins)
        is_inside = [folder.is_relative_to(self._files.workdir) for folder in maker.resolver.dynamic]
        if maker.may_drift or not all(is_inside):
            resolved.snapshot = _UNKNOWN
        elif is_inside:
            resolved.snapshot = self._snapshot_digest
        return resolved


def _archs_left(made: dict[str, recipes.Recipe], failures: Mapping[str, object]) -> list[str]:
    """Where a pool rents two kinds of processor, one of them will do. Empty if none or all failed."""
    return sorted(archs_of(made) - archs_of(failures)) if failures and LOCAL not in failures else []


def archs_of(platforms: Iterable[str]) -> set[str]:
    return {arch for each in platforms if (arch := _ARCHS.get(each.partition("-")[2]))}


def _hash(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()
