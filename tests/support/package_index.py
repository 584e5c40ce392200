"""A Python package index over files of the test's choosing, and tiny wheels to put in it."""

import base64
import hashlib
import html
import re
import socket
import zipfile
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from urllib.parse import quote, unquote

from tests.testcloud.server import Server

_HTML = {"Content-Type": "text/html"}
_NOT_FOUND = 404, {}, b""


def make_wheel(folder, name, version="1.0", *, files=None, requires=()):
    """By default it holds one module of that name, which has a `__version__`."""
    stem = name.replace("-", "_")
    info = f"{stem}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    contents = dict(files or {f"{stem}.py": f"__version__ = {version!r}\n"})
    contents[f"{info}/METADATA"] = "\n".join([*metadata, *(f"Requires-Dist: {r}" for r in requires), ""])
    contents[f"{info}/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    contents[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*contents, f"{info}/RECORD"])
    Path(folder).mkdir(parents=True, exist_ok=True)
    path = Path(folder) / f"{stem}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for member, content in contents.items():
            wheel.writestr(member, content)
    return path


def _canonical(name):
    return re.sub(r"[-_.]+", "-", name).lower()


def _project(path):
    return _canonical(path.name.partition("-")[0] if path.suffix == ".whl" else path.name.rpartition("-")[0])


@cache
def _sha256(path, _modified_ns):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _link(path):
    target = f"../../files/{quote(path.name)}#sha256={_sha256(path, path.stat().st_mtime_ns)}"
    metadata = ' data-core-metadata="true"' if path.suffix == ".whl" else ""
    return f'<a href="{target}"{metadata}>{html.escape(path.name)}</a>\n'


def _metadata(path):
    with zipfile.ZipFile(path) as wheel:
        return wheel.read(next(n for n in wheel.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", n)))


class PackageIndex(AbstractContextManager):
    """Serves the simple API (PEP 503 and 658) on `listener`, by default on loopback."""

    credentials = None  # (user, password), which it then demands

    def __init__(self, listener=None):
        listener = listener or socket.create_server(("127.0.0.1", 0))
        self.index_url = "http://{}:{}/simple/".format(*listener.getsockname())
        self.requests = []  # (the caller's address, the path)
        self._files = {}
        self._server = Server(self._respond)
        self._server.listen(listener)

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._server.close()

    def add(self, *paths):
        """Wheels, source distributions, or folders of them. They are served from where they are."""
        for path in map(Path, paths):
            files = [*path.glob("*.whl"), *path.glob("*.tar.gz")] if path.is_dir() else [path]
            self._files |= {file.name: file for file in files}

    def _respond(self, request):
        path = unquote(request.path)
        self.requests.append((request.peer, path))
        if self.credentials:
            expected = "Basic " + base64.b64encode(":".join(self.credentials).encode()).decode()
            if request.headers.get("Authorization") != expected:
                return 401, {"WWW-Authenticate": 'Basic realm="packages"'}, b""
        kind, _, name = path.strip("/").partition("/")
        if kind == "simple":
            links = [_link(file) for file in self._files.values() if _project(file) == _canonical(name)]
            return (200, _HTML, ("<!DOCTYPE html>\n" + "".join(links)).encode()) if links else _NOT_FOUND
        if kind != "files" or not (file := self._files.get(name.removesuffix(".metadata"))):
            return _NOT_FOUND
        return 200, {}, _metadata(file) if name.endswith(".metadata") else file
