"""The packages that a job gets from their source folders: its own, and those that it names by path."""

from __future__ import annotations

import re
from pathlib import Path

from tidemill.client.environments.declarations.project_files import ProjectFiles
from tidemill.client.snapshots.repositories import Repository

# Build backends and plugins that ask git for the version, and the variable that each takes instead.
_VERSION_VARIABLES = {
    r"setuptools[-_]scm|hatch-vcs|flit[-_]scm": "SETUPTOOLS_SCM_PRETEND_VERSION",
    r"pdm-backend": "PDM_BUILD_SCM_VERSION",
    r"poetry-dynamic-versioning": "POETRY_DYNAMIC_VERSIONING_BYPASS",
    r"uv-dynamic-versioning": "UV_DYNAMIC_VERSIONING_BYPASS",
    r"\bpbr\b": "PBR_VERSION",
}


def is_package(files: ProjectFiles, folder: Path) -> bool:
    """Whether it says how it is built."""
    uv, poetry = files.pyproject(folder, "tool", "uv"), files.pyproject(folder, "tool", "poetry")
    if (said := uv.get("package", poetry.get("package-mode"))) is not None:
        return bool(said)
    return "build-system" in files.pyproject(folder) or files.has(folder / "setup.py")


def may_be_package(files: ProjectFiles, folder: Path) -> bool:
    """pip installs a project with no build system too, and a src folder is of no use without that."""
    has_src = "project" in files.pyproject(folder) and (folder / "src").is_dir()
    return is_package(files, folder) or (has_src and "package" not in files.pyproject(folder, "tool", "uv"))


def name_of(files: ProjectFiles, folder: Path) -> str:
    """Empty if only its setup.py knows."""
    name = files.pyproject(folder, "project").get("name")
    return str(name or files.pyproject(folder, "tool", "poetry").get("name", ""))


def version_variable(files: ProjectFiles, folder: Path) -> str:
    """The one that tells its build the version, as a job's copy has no .git. Empty if it needs none."""
    needs = str(files.pyproject(folder, "build-system").get("requires", ""))
    needs += files.text(folder / "setup.py") if files.has(folder / "setup.py") else ""
    names = [name for pattern, name in _VERSION_VARIABLES.items() if re.search(pattern, needs)]
    return names[0] if names and not files.has(folder / "PKG-INFO") else ""


def version_by_git(folder: Path) -> str:
    repository = Repository.around(folder)
    described = repository.git("describe", "--tags", "--long", "--match=*[0-9]*")[0] if repository else ""
    found = re.fullmatch(r"\D*(\d+(?:\.\d+)*(?:(?:a|b|rc)\d+)?).*-(\d+)-(g\w+)", described)
    if not found:
        return "0.0.0"
    return found[1] if found[2] == "0" else f"{found[1]}.post{found[2]}+{found[3]}"
