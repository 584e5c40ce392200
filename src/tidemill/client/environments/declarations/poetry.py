"""Reads a Poetry project with Poetry's own library."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name
from poetry.core.factory import Factory

from tidemill.client.environments.declarations.indexes import Indexes
from tidemill.client.environments.declarations.project_files import ProjectFiles, table
from tidemill.client.environments.declarations.requirements import Requirements
from tidemill.inputs.text import error_at


def read_poetry(
    folder: Path, files: ProjectFiles, indexes: Indexes, requirements: Requirements, *, uses_lock: bool
) -> None:
    """What `poetry install` would install. The lock's versions are kept wherever they still fit."""
    poetry = files.pyproject(folder, "tool", "poetry")
    try:
        package = Factory().create_poetry(folder).package
    except Exception as error:  # it has no one class for what is wrong with a file
        raise error_at(files.name(folder / "pyproject.toml"), None, f"{error}".strip()) from None
    sources = _take_sources(poetry.get("source", []), indexes)
    locked = files.toml(folder / "poetry.lock").get("package", []) if uses_lock else []
    commits = {canonicalize_name(e["name"]): table(e, "source").get("resolved_reference") for e in locked}
    for name in sorted(package.dependency_group_names()):
        for dependency in package.dependency_group(name).dependencies_for_locking:
            if dependency.is_optional():
                continue
            if dependency.is_vcs() and commits.get(dependency.name):
                dependency._source_resolved_reference = commits[dependency.name]
                requirements.lines.append(dependency.to_pep_508(resolved=True))
            else:
                requirements.lines.append(dependency.to_pep_508())
            if url := sources.get((dependency.source_name or "").lower()):
                requirements.from_index.append((dependency.name, str(dependency.marker), url))
            if dependency.is_vcs() or dependency.is_url():
                indexes.address(dependency.source_url or "")
    requirements.preferences = {entry["name"]: entry["version"] for entry in locked}
    counts = Counter(entry["name"] for entry in locked)
    for entry in (entry for entry in locked if counts[entry["name"]] > 1):
        marker = entry.get("markers", "")
        marker = marker.get("main", "") if isinstance(marker, dict) else marker
        if marker and "extra" not in marker:
            requirements.forks.append({"name": entry["name"], "version": entry["version"], "marker": marker})
    requirements.is_pinned = uses_lock
    if not requirements.requires_python and "||" not in (bounds := str(package.python_constraint)):
        requirements.requires_python = (
            "" if bounds == "*" else f"=={bounds}" if bounds[0].isdigit() else bounds
        )


def _take_sources(sources: list[dict[str, Any]], indexes: Indexes) -> dict[str, str]:
    """A primary source takes the default index's place, unless PyPI is listed too. Returns them by name."""
    urls = {}
    keeps_default = any("url" not in source for source in sources)
    for source in sources:
        if "url" in source:
            url = urls[source["name"].lower()] = indexes.address(source["url"])
            indexes.add_login(url, f"POETRY_HTTP_BASIC_{source['name']}")
            if source.get("priority", "primary") in ("primary", "default") and not keeps_default:
                indexes.default, keeps_default = url, True
            elif source.get("priority") == "explicit":
                indexes.explicit.append({"url": url})
            else:
                indexes.add_extra(url)
    return urls
