"""Small Python projects, and the real build backends as wheels, made from those that are installed here."""

import os
import subprocess
import zipfile
from importlib import metadata
from pathlib import Path

import uv
from packaging.requirements import Requirement

_OWN_SETTINGS = ("PIP_", "UV_", "CONDA", "MAMBA", "VIRTUAL_ENV", "SSL_CERT_FILE")
BACKENDS = {
    "hatchling": "hatchling.build",
    "setuptools": "setuptools.build_meta",
    "poetry-core": "poetry.core.masonry.api",
}


def repack(name, folder):
    """Makes wheels of an installed distribution, and of all that it needs."""
    found = metadata.distribution(name)
    info = next(file.parent.name for file in found.files if file.name == "WHEEL" and len(file.parts) == 2)
    tag = next(line[5:] for line in found.read_text("WHEEL").splitlines()[::-1] if line.startswith("Tag: "))
    path = Path(folder) / f"{info.removesuffix('.dist-info')}-{tag}.whl"
    if path.exists():
        return
    with zipfile.ZipFile(path, "w") as wheel:
        kept = [file for file in found.files if file.parts[0] != ".." and file.suffix != ".pyc"]
        for file in kept:
            if str(file) != f"{info}/RECORD":
                wheel.writestr(str(file), file.read_binary())
        wheel.writestr(f"{info}/RECORD", "".join(f'"{file}",,\n' for file in kept))
    for need in map(Requirement, found.requires or ()):
        if not need.marker or need.marker.evaluate({"extra": ""}):
            repack(need.name, folder)


def build_tools(folder):
    for name in (*BACKENDS, "editables"):
        repack(name, folder)


def use_index(url, folder, monkeypatch):
    """Leads uv and pip to this index alone."""
    for name in [name for name in os.environ if name.startswith(_OWN_SETTINGS)]:
        monkeypatch.delenv(name)
    for name, value in {
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PIP_INDEX_URL": url,
        "UV_DEFAULT_INDEX": url,
        "UV_CACHE_DIR": folder / "uv-cache",
        "UV_PYTHON_DOWNLOADS": "never",
        "XDG_CONFIG_HOME": folder / "config",
    }.items():
        monkeypatch.setenv(name, str(value))


def pyproject(*dependencies, name="model", backend="hatchling", more=""):
    """With no `backend`, it is not a package."""
    text = f'[project]\nname = "{name}"\nversion = "1.0"\ndependencies = {list(dependencies)!r}\n{more}\n'
    if backend:
        text += f'[build-system]\nrequires = ["{backend}"]\nbuild-backend = "{BACKENDS[backend]}"\n'
    return text


def run_uv(*words, cwd):
    subprocess.run([uv.find_uv_bin(), "--quiet", *map(str, words)], cwd=cwd, check=True)
