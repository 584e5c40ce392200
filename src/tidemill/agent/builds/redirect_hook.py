"""A job's `sitecustomize`: what would be imported from the submitter's workdir comes from the working copy.

It runs in the job's own Python, whose version may be old.
"""

import os
import sys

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
