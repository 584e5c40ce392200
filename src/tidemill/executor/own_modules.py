"""The program's own modules as it imported them, which go with each call. Installed packages do not."""

from __future__ import annotations

import contextlib
import functools
import inspect
import marshal
import os
import sys
import sysconfig
import threading
import time
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

import psutil

from tidemill.common import notices

Sent = tuple[bool, bytes | CodeType | None]  # whether it is a package, and its code; None if that is lost

_INSTALLED = {"site-packages", "dist-packages"}
_NOT_OWN = ("__main__", "__mp_main__", "tidemill", "cloudpickle", "sitecustomize", "usercustomize")
_PYC_STAMP = slice(4, 16)  # flags, then the time and size of the source

_lock = threading.Lock()
_seen: dict[str, tuple[ModuleSpec, Sent | None]] = {}  # a reload makes a new spec


def packed_modules(workdir: Path | None) -> bytes:
    """What the runner needs in order to import as this program does."""
    folders = [Path(os.path.realpath(entry)) for entry in sys.path if isinstance(entry, str)]
    search_path = [
        str(folder.relative_to(workdir))
        for folder in folders
        if workdir and folder.is_relative_to(workdir) and not _is_installed(str(folder))
    ]
    # Version 2 has no references, so equal content gives equal bytes, which are stored once.
    return marshal.dumps((search_path, {**remember_modules(), **_cloudpickle()}), 2)


def remember_modules() -> dict[str, Sent]:
    """Reads each module's file the first time that it sees the module."""
    with _lock:
        own = {}
        for name, module in sys.modules.copy().items():
            # Not getattr, which would load a lazy module.
            is_module = issubclass(type(module), ModuleType)
            spec = object.__getattribute__(module, "__dict__").get("__spec__") if is_module else None
            if not isinstance(spec, ModuleSpec) or spec.name != name:
                continue
            if name not in _seen or _seen[name][0] is not spec:
                _seen[name] = spec, _read(module, spec)
            if sent := _seen[name][1]:
                own[name] = sent
        for name in list(own):
            while (name := name.rpartition(".")[0]) and name in _seen and not _seen[name][0].origin:
                own[name] = True, b""  # a namespace package
        return own


@functools.cache
def _cloudpickle() -> dict[str, Sent]:
    """Compiled, since each job would otherwise spend longer on it than on starting Python."""
    specs = [sys.modules[name].__spec__ for name in ("cloudpickle", "cloudpickle.cloudpickle")]
    return {
        spec.name: (spec.name == "cloudpickle", SourceFileLoader(spec.name, spec.origin).get_code(spec.name))
        for spec in specs
        if spec and spec.origin
    }


@functools.cache
def _standard_library() -> tuple[str, ...]:
    return os.path.dirname(os.__file__) + os.sep, sysconfig.get_path("stdlib") + os.sep


def _is_installed(path: str) -> bool:
    return (path + os.sep).startswith(_standard_library()) or not _INSTALLED.isdisjoint(path.split(os.sep))


def _read(module: ModuleType, spec: ModuleSpec) -> Sent | None:
    path = spec.origin or ""
    if not path.endswith(".py") or spec.name.partition(".")[0] in _NOT_OWN or _is_installed(path):
        return None
    is_package = spec.submodule_search_locations is not None
    try:
        source, status = Path(path).read_bytes(), os.stat(path)
    except NotADirectoryError:  # it is in a zip file
        return None
    except OSError:
        return is_package, None
    if status.st_ctime >= _started_at():
        if type(spec.loader) is SourceFileLoader and _was_edited(module, spec, source, status):
            return is_package, None
        notices.announce(
            f"{path} was saved after this program started. Jobs run it as it is now, so if you saved it "
            "after importing it, reload it here too."
        )
    return is_package, source


@functools.cache
def _started_at() -> float:
    started_at = psutil.Process().create_time()
    if sys.platform == "linux":  # where psutil counts from a time of boot in whole seconds
        started_at += time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - psutil.boot_time()
    return started_at


def _was_edited(module: ModuleType, spec: ModuleSpec, source: bytes, status: os.stat_result) -> bool:
    """Whether its bytecode file or its functions show that it was imported from another source."""
    with contextlib.suppress(OSError), open(spec.cached or "", "rb") as file:
        stamp = file.read(_PYC_STAMP.stop)[_PYC_STAMP]
        numbers = (0, int(status.st_mtime), status.st_size)
        expected = b"".join((each & 0xFFFFFFFF).to_bytes(4, "little") for each in numbers)
        is_kept_fresh = (
            not sys.dont_write_bytecode and os.access(file.name, os.W_OK) and not stamp[:1].strip(b"\0")
        )
        if is_kept_fresh and stamp != expected:
            return True
    try:
        compiled = set(_code_within(compile(source, str(spec.origin), "exec", dont_inherit=True)))
    except (SyntaxError, ValueError):
        return True
    members = list(vars(module).values())
    members += [each for cls in members if isinstance(cls, type) for each in vars(cls).values()]
    loaded = (each.__code__ for each in members if inspect.isfunction(each))
    return any(code.co_filename == spec.origin and code not in compiled for code in loaded)


def _code_within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _code_within(each)
