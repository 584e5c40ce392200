"""Released versions, as their users still have them."""

import os
import subprocess
from pathlib import Path

FIXTURES = Path(__file__).parent / "fixtures"
FIRST = "0.1.0"


def unpack(archive, folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "--no-same-owner", "-xf", archive, "-C", folder], check=True)


def unpack_release(version, folder):
    """Returns the variables that make a command run that version."""
    unpack(FIXTURES / version / "package.tar.xz", Path(folder, version))
    return importing_from(Path(folder, version))


def importing_from(folder):
    return {"PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(folder)])}
