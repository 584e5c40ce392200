"""A job's `sitecustomize`: what would be imported from the submitter's workdir comes from the working copy.

It runs in the job's own Python, whose version may be old.
"""

import os
import sys
from importlib.machinery import SourceFileLoader

_HERE = os.path.dirname(os.path.abspath(__file__))


def _moved(path: str, workdir: str, copy: str) -> str:
    """What the snapshot left out, such as a virtual environment in the workdir, stays where it is."""
    real = os.path.realpath(path) if os.path.isabs(path) else path
    if not (real + "/").startswith(workdir + "/"):
        return path
    inside = copy + real[len(workdir) :]
    return inside if os.path.exists(inside) or os.path.exists(inside + ".py") else path


def _redirect(workdir: str, copy: str) -> None:
    sys.path[:] = [_moved(path, workdir, copy) for path in sys.path]
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):  # setuptools
            tables = [getattr(module, "MAPPING", {}), getattr(module, "NAMESPACES", {})]
        elif name == "editables.redirector":  # hatchling and pdm
            tables = [module.RedirectingFinder._redirections]
        else:
            continue
        for table in tables:
            for package, place in table.items():
                is_list = isinstance(place, list)
                moved = [_moved(path, workdir, copy) for path in (place if is_list else [place])]
                table[package] = moved if is_list else moved[0]
    has_links = any("/__editable__." in path for path in sys.path)  # setuptools' strict mode
    # Those of scikit-build-core and meson-python.
    if has_links or any(name.endswith(("_editable", "_editable_loader")) for name in sys.modules):
        sys.meta_path.insert(0, _Finder(workdir, copy))  # type: ignore[arg-type]


class _Finder:
    """For the editable installs that have no table to edit: a tree of links, or a finder of another make."""

    def __init__(self, workdir: str, copy: str) -> None:
        self._folders = workdir, copy
        self._finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]

    def find_spec(self, name: str, path: "list[str] | None" = None, target: None = None) -> object:
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in self._finders)), None)
        if spec and spec.origin and spec.origin.endswith(".py"):
            moved = _moved(spec.origin, *self._folders)
            if moved != spec.origin:
                spec.origin, spec.loader, spec.cached = moved, SourceFileLoader(name, moved), None
        return spec


def _run_hidden_hook() -> None:
    """This module hides any other of its name."""
    sys.path[:] = [path for path in sys.path if path != _HERE]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    if "TIDEMILL_WORKDIR" in os.environ:
        _redirect(os.environ["TIDEMILL_WORKDIR"], os.environ["TIDEMILL_WORKING_COPY"])
    _run_hidden_hook()
