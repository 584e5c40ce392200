"""Packs the agent, from the installed package, into one file that any python3 can run."""

from __future__ import annotations

import functools
import hashlib
import io
import zipfile
from pathlib import Path
from typing import NamedTuple

PACKAGES = ("common", "protocol", "files", "agent", "engines")
# Isolated from the node's packages and variables; UTF-8 whatever its locale, so that bytes stay as they are.
PYTHON_OPTIONS = ("-I", "-S", "-X", "utf8")
EXIT_NO_PYTHON = 127  # the shell's own code where there is none at all
_MAIN = """import sys
import zipimport

if sys.version_info < (3, 9):
    sys.stderr.write("Tidemill needs python3 3.9 or later on a node, and this is " + sys.version.split()[0])
    sys.exit(%d)


class Importer(zipimport.zipimporter):
    def get_filename(self, name):
        # zipimport would compile the module only to learn this, and then again to run it.
        ending = "/__init__.py" if self.is_package(name) else ".py"
        return self.archive + "/" + self.prefix + name.rpartition(".")[2] + ending


sys.path_hooks.insert(0, Importer)
if sys.argv[1:2] == ["multiplex"]:
    from tidemill.agent.server.multiplexer import serve

    serve(sys.argv[2])
from tidemill.agent.main import main

main(sys.argv[1:], "%s")
"""


class Archive(NamedTuple):
    code: str  # a hash of the sources
    content: bytes

    @property
    def name(self) -> str:
        return f"agent-{self.code}.pyz"


@functools.cache
def agent_archive() -> Archive:
    package = Path(__file__).parent.parent
    sources = {"tidemill/__init__.py": b""}
    for name in PACKAGES:
        for path in sorted((package / name).rglob("*.py")):
            sources[f"tidemill/{path.relative_to(package).as_posix()}"] = path.read_bytes()
    code = hashlib.sha256(repr((sources, _MAIN)).encode()).hexdigest()[:16]
    sources["__main__.py"] = (_MAIN % (EXIT_NO_PYTHON, code)).encode()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, source in sources.items():
            archive.writestr(zipfile.ZipInfo(name), source, zipfile.ZIP_DEFLATED)
    return Archive(code, buffer.getvalue())
