"""Registers the toy in each Python process that has this folder first on its PYTHONPATH."""

import os
import runpy
import sys
from importlib.machinery import PathFinder
from pathlib import Path

_HERE = Path(__file__).parent
# Python loads only one module of this name, and the next one installs the network guard.
_others = [folder for folder in os.environ["PYTHONPATH"].split(os.pathsep) if Path(folder) != _HERE]
runpy.run_path(PathFinder.find_spec("sitecustomize", _others).origin)
sys.path.append(str(_HERE.parents[3]))

from tests.providers.toy import ENTRY  # noqa: E402
from tidemill.config.providers import PROVIDERS  # noqa: E402

PROVIDERS.update(ENTRY)
