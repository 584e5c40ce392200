"""Prints what is installed, as JSON. It runs in the submitter's own Python, whose version may be old."""

import json
import sys
from importlib import metadata


def describe(distribution: metadata.Distribution) -> "dict[str, object]":
    paths = [line.split(",")[0] for line in (distribution.read_text("RECORD") or "").splitlines()]
    return {
        "name": distribution.metadata["Name"],
        "version": distribution.version,
        "requires": distribution.requires or [],
        "installer": (distribution.read_text("INSTALLER") or "").strip(),
        "origin": json.loads(distribution.read_text("direct_url.json") or "{}"),
        "modules": sorted({path.split("/")[0].split(".")[0] for path in paths} - {"", "__pycache__"}),
        "programs": [path.rpartition("/")[2] for path in paths if "../bin/" in path],
    }


if __name__ == "__main__":
    sys.path[:] = [path for path in sys.path if path]
    found = [describe(each) for each in metadata.distributions() if each.metadata["Name"]]
    print(json.dumps({"prefix": sys.prefix, "path": sys.path, "packages": found}))
