"""Wheels of the packages that the tests themselves run with, for a test machine to install."""

import os
import zipfile
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.testcloud.image import cache_folder

_MADE_BY_THE_INSTALLER = ("INSTALLER", "REQUESTED", "RECORD", "direct_url.json")


def installed_wheels(*requirements):
    """Of these and of all that they need. Each is packed once, and cached."""
    seen, waiting = set(), [Requirement(each) for each in requirements]
    while waiting:
        wanted = waiting.pop()
        for extra in ("", *wanted.extras):
            if (key := (canonicalize_name(wanted.name), extra)) not in seen:
                seen.add(key)
                needs = map(Requirement, metadata.requires(wanted.name) or ())
                waiting += [n for n in needs if not n.marker or n.marker.evaluate({"extra": extra})]
    return [_wheel(metadata.distribution(name)) for name in sorted({name for name, _ in seen})]


def _wheel(package):
    tag = next(
        line.split()[1] for line in package.read_text("WHEEL").splitlines()[::-1] if line[:4] == "Tag:"
    )
    stem = canonicalize_name(package.name).replace("-", "_")
    path = cache_folder() / "wheels" / f"{stem}-{package.version}-{tag}.whl"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        with zipfile.ZipFile(partial, "w", strict_timestamps=False) as wheel:
            record = next(
                file for file in package.files if file.match("*.dist-info/RECORD") and len(file.parts) == 2
            )
            left_out = {record.with_name(name) for name in _MADE_BY_THE_INSTALLER}
            files = [
                f for f in package.files if f.parts[0] != ".." and f.suffix != ".pyc" and f not in left_out
            ]
            for file in files:
                wheel.write(file.locate(), str(file))
            wheel.writestr(str(record), "".join(f'"{file}",,\n' for file in [*files, record]))
        partial.rename(path)
    return path
