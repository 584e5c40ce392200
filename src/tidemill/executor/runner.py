"""The program of a call's job: `runner.py OFFSET` makes the call, and writes what came of it to a file.

It is sent with each call, and needs only the standard library. It must parse on any Python 3 that a node
may have, to say that the version is wrong. So its annotations are strings.
"""

import gc
import marshal
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import CodeType, ModuleType
    from typing import Any, NoReturn

# In the working copy.
CALL_FOLDER = ".tidemill-call"
ARGUMENTS_FILE = ".tidemill-arguments"
RESULT_FILE = ".tidemill-result"
# In the call's folder.
PYTHON_FILE, MODULES_FILE, FUNCTION_FILE = "python", "modules", "function"
CALL_VARIABLE = "TIDEMILL_CALL"

# The kinds of result. Its file has a line that `main` writes, then a text, then a pickle.
VALUE, RAISED, RAISED_IN_PARTS, FAILED = "value", "raised", "raised-in-parts", "failed"
MAX_TEXT_CHARS = 100000
PYTHON = f"{sys.implementation.name}-{sys.version_info[0]}.{sys.version_info[1]}"


class _SentLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, content: "bytes | CodeType") -> None:
        super().__init__(name, path)
        self._content = content

    def get_code(self, fullname: str) -> "CodeType":
        return (
            self.source_to_code(self._content, self.path)
            if isinstance(self._content, bytes)
            else self._content
        )


class _SentModules:
    """Imports the caller's own modules as the caller imported them, whatever their files hold by now."""

    def __init__(self, modules: "dict[str, tuple[bool, bytes | CodeType | None]]") -> None:
        self._modules = modules

    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in self._modules:
            return None
        is_package, content = self._modules[name]
        if content is None:
            # Not an ImportError, which a program may take for a missing option and carry on.
            raise RuntimeError(
                f"The module {name} was edited after the calling program imported it, so this job would run "
                "other code. Restart that program, or use importlib.reload."
            )
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec and not content and not spec.origin:  # a namespace package
            return spec
        if not (spec and isinstance(spec.loader, SourceFileLoader)):
            spec = ModuleSpec(name, None, origin=name.replace(".", "/") + ".py", is_package=is_package)
            spec.has_location = True
        spec.loader = _SentLoader(name, str(spec.origin), content)
        return spec


class _AbsentTidemill:
    """The module with the function often imports Tidemill too, which the node need not have."""

    _SOURCE = b"""
def __getattr__(name):
    def refuse(*args, **options):
        raise ImportError("Tidemill is not installed in this job. Add it to the job's requirements.")
    if name.startswith("_"):
        raise AttributeError(name)
    return type(name, (Exception,), {"__init__": refuse, "__class_getitem__": classmethod(lambda c, _: c)})
"""

    def find_spec(self, name: str, path: object, target: object = None) -> "ModuleSpec | None":
        return ModuleSpec(name, _SentLoader(name, name, self._SOURCE)) if name == "tidemill" else None


def _prepare_imports(folder: str) -> None:
    with open(os.path.join(folder, MODULES_FILE), "rb") as file:
        search_path, modules = marshal.load(file)
    sys.meta_path.insert(0, _SentModules(modules))
    sys.meta_path.append(_AbsentTidemill())
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(folder)]
    gc.disable()  # these modules stay, and looking for garbage among them slows every short job
    # First, so that a file of the project's cannot stand in for a module that these need.
    import traceback  # noqa: F401

    import cloudpickle  # noqa: F401

    gc.freeze()
    gc.enable()
    sys.path[:0] = map(os.path.abspath, search_path)


def _call(folder: str, offset: int) -> object:
    import pickle

    with open(os.path.join(folder, FUNCTION_FILE), "rb") as file:
        first = pickle.Unpickler(file)
        function, initializer, initargs, is_chunk, _ = first.load()
    shared = first.memo.copy()

    class Arguments(pickle.Unpickler):
        def persistent_load(self, number: int) -> object:
            return shared[number]

    with open(ARGUMENTS_FILE, "rb") as file:
        file.seek(offset)
        calls = Arguments(file).load()
    if initializer:
        initializer(*initargs)
    values = [function(*args, **kwargs) for args, kwargs in calls]
    return values if is_chunk else values[0]


def _pickled(value: object) -> bytes:
    import cloudpickle

    return bytes(cloudpickle.dumps(value))


def _survives(value: object) -> "Any":
    """Its copy in a list, or nothing."""
    import pickle

    try:
        return [pickle.loads(_pickled(value))]
    except Exception:
        return []


def _pickled_error(error: BaseException) -> "tuple[str, bytes]":
    """Pickle calls the class with `args`, which fails or garbles the message if `__init__` takes others."""
    import contextlib

    with contextlib.suppress(Exception):
        [copy] = _survives(error)
        if type(copy) is type(error) and str(copy) == str(error):
            return RAISED, _pickled(error)
    if not _survives(type(error)):
        return FAILED, b""
    args = tuple(each if _survives(each) else object.__repr__(each) for each in error.args)
    attributes = {name: each for name, each in vars(error).items() if _survives(each)}
    if isinstance(error, OSError):  # these are not in its __dict__
        names = ("errno", "strerror", "filename", "filename2")
        attributes.update({name: getattr(error, name) for name in names if getattr(error, name) is not None})
    return RAISED_IN_PARTS, _pickled((type(error), args, attributes))


def _outcome(folder: str, offset: int) -> "tuple[str, str, bytes]":
    with open(os.path.join(folder, PYTHON_FILE)) as file:
        callers = file.read()
    if callers != PYTHON:
        problem = (
            f"The job has Python {PYTHON} ({sys.executable}), but the caller has {callers}, and functions "
            'cannot pass between them. Give environment="auto", or an image with the caller\'s version.'
        )
        return FAILED, problem, b""
    _prepare_imports(folder)
    import traceback

    try:
        value = _call(folder, offset)
    except BaseException as error:
        text = traceback.format_exc()
        kind, data = _pickled_error(error)
        return kind, text if data else f"The call's exception cannot be pickled.\n{text}", data
    try:
        return VALUE, "", _pickled(value)
    except Exception as error:
        return FAILED, f"The call's value, a {type(value).__name__}, cannot be pickled: {error}", b""


def main() -> "NoReturn":
    path, process = os.path.abspath(RESULT_FILE), os.getpid()
    names = (CALL_VARIABLE, "TIDEMILL_JOB_ID", "TIDEMILL_ATTEMPT", "TIDEMILL_RANK")
    words = [os.environ[name] for name in names]
    if os.path.lexists(path):  # of an earlier attempt, or of a job that this one comes after
        os.unlink(path)
    kind, text, data = _outcome(os.path.abspath(CALL_FOLDER), int(sys.argv.pop()))
    if os.getpid() == process:  # and not a child that the call forked
        encoded = text[-MAX_TEXT_CHARS:].encode("utf-8", "backslashreplace")
        with open(path, "wb") as file:
            file.write(" ".join([*words, PYTHON, kind, str(len(encoded)), str(len(data))]).encode() + b"\n")
            file.write(encoded)
            file.write(data)
    sys.exit(None if kind == VALUE else text.rstrip())


if __name__ == "__main__":
    main()
