"""Fetches the pinned installers for a platform, from the user's own index or channel, into the home."""

from __future__ import annotations

import contextlib
import hashlib
import http.client
import io
import os
import shutil
import sys
import tarfile
import tempfile
import urllib.request
from importlib import metadata
from pathlib import Path

from tidemill.client.environments.declarations.indexes import Indexes, without_logins
from tidemill.client.environments.declarations.project_files import table
from tidemill.client.environments.uv_program import ResolveError, run_tool, run_uv, uv_platform
from tidemill.common.filesystem import write_atomically
from tidemill.config.home import Home
from tidemill.inputs.yaml_text import read_yaml
from tidemill.protocol.recipes import this_platform

MICROMAMBA_VERSION = "2.9.0"
RATTLER = "py-rattler==0.30.0"
# conda-forge's name for each platform, and the SHA-256 of its package for those of the rented nodes.
CONDA_PLATFORMS = {
    "linux-x86_64": ("linux-64", "8761c382127e6363bd9e0a2451aa3ef90d071a79133f736e2f759a3bf13040dd"),
    "linux-aarch64": ("linux-aarch64", "e705ffeed90ce0659eb546e4b1e1028c9eaf0bc9cc854867b19ac5ce0ba5852f"),
    "darwin-x86_64": ("osx-64", ""),
    "darwin-aarch64": ("osx-arm64", ""),
}
MAX_PACKAGE_BYTES = 64 << 20
DOWNLOAD_TIMEOUT_S = 60.0


def uv_for(platform: str, home: Home, indexes: Indexes) -> Path:
    version = metadata.version("uv")
    program = home.path / "tools" / f"uv-{version}-{platform}" / "uv"
    if not program.exists():
        with tempfile.TemporaryDirectory() as scratch:
            words = ["pip", "install", f"uv=={version}", "--only-binary=:all:", f"--target={scratch}"]
            words += [f"--python-platform={uv_platform(platform)}", *(["--no-index"] * indexes.is_off)]
            try:
                run_uv(words, Path(scratch), indexes.resolver_variables())
            except ResolveError as error:
                raise ResolveError(
                    f"uv {version} for {platform} is not to be had from your index: {error}"
                ) from None
            _keep(Path(scratch, "bin/uv").read_bytes(), program, home)
    return program


def micromamba_for(platform: str, home: Home, indexes: Indexes) -> Path:
    program = home.path / "tools" / f"micromamba-{MICROMAMBA_VERSION}-{platform}" / "micromamba"
    if not program.exists() and platform == this_platform() and (own := _installed_micromamba()):
        _keep(own.read_bytes(), program, home)
    if not program.exists():
        folder, digest = CONDA_PLATFORMS[platform]
        url = f"{_conda_forge(indexes).rstrip('/')}/{folder}/micromamba-{MICROMAMBA_VERSION}-0.tar.bz2"
        try:
            with urllib.request.urlopen(url, timeout=DOWNLOAD_TIMEOUT_S) as reply:
                package = reply.read(MAX_PACKAGE_BYTES)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise ResolveError(without_logins(f"{url} could not be fetched: {error}")) from None
        if digest and hashlib.sha256(package).hexdigest() != digest:
            raise ResolveError(without_logins(f"{url} does not hold what conda-forge published"))
        with tarfile.open(fileobj=io.BytesIO(package)) as archive:
            member = archive.extractfile("bin/micromamba")
            assert member
            _keep(member.read(), program, home)
    return program


def _installed_micromamba() -> Path | None:
    """The user's own, if it is of the pinned version."""
    program = shutil.which("micromamba")
    with contextlib.suppress(ResolveError):
        if program and run_tool([program, "--version"], Path("/"), {}).strip() == MICROMAMBA_VERSION:
            return Path(program)
    return None


def _conda_forge(indexes: Indexes) -> str:
    """By the user's conda settings, or else by the default of conda's own library."""
    alias = os.environ.get("CONDA_CHANNEL_ALIAS") or os.environ.get("MAMBA_CHANNEL_ALIAS")
    for path in filter(os.path.isfile, [os.environ.get("CONDARC", ""), os.path.expanduser("~/.condarc")]):
        alias = alias or table(read_yaml(path).data).get("channel_alias")
    if alias:
        return f"{alias.rstrip('/')}/conda-forge"
    question = "import rattler; print(rattler.Channel('conda-forge').base_url)"
    words = ["run", "--isolated", "--no-project", "-p", sys.executable, "--with", RATTLER]
    return run_uv([*words, "python", "-c", question], Path("/"), indexes.resolver_variables()).strip()


def _keep(content: bytes, program: Path, home: Home) -> None:
    home.ensure()
    program.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(program, content, mode=0o755, sync=False)
