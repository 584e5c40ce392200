"""Pickles calls so that what they have in common is stored once, and reads what comes back."""

from __future__ import annotations

import contextlib
import inspect
import io
import marshal
import pickle
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from types import CodeType
from typing import IO, Any

import cloudpickle

from tidemill.model.errors import InputError

Call = tuple[tuple[Any, ...], dict[str, Any]]  # the arguments, by position and by name
Memo = dict[int, tuple[int, Any]]  # by id: the number of an object in a pickle, and the object

# In the search for the part of an object that cannot be pickled.
MAX_DEPTH = 10
MAX_PARTS = 10_000

_sent_classes: weakref.WeakSet[type] = weakref.WeakSet()


class UnpicklableError(InputError, pickle.PicklingError):
    """Something that a call needs cannot be sent to a job."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> object:
        if type(value) is CodeType:  # cloudpickle drops its file's name, which a traceback needs
            return marshal.loads, (marshal.dumps(value, 2),)
        return super().reducer_override(value)


class _Nowhere:
    def write(self, data: object) -> None:
        pass


def _dump(value: object, pickler: Any) -> Memo:
    pickler.dump(value)
    memo: Memo = pickler.memo.copy()
    _sent_classes.update(each for _, each in memo.values() if issubclass(type(each), type))
    return memo


def _memo_of(value: object) -> Memo:
    return _dump(value, _Pickler(_Nowhere()))


class _ChunkPickler(_Pickler):
    def __init__(self, file: IO[bytes], shared: Memo, function_globals: dict[int, object]) -> None:
        super().__init__(file)
        self._shared = shared
        self.globals_ref = dict(function_globals)  # functions of one script keep sharing its variables

    def persistent_id(self, value: object) -> int | None:
        found = self._shared.get(id(value))
        return found[0] if found else None


class CallPickler:
    """Writes `head` to `file`, with the objects that the first and the last chunk both contain.

    A chunk's pickle refers to those by number, so the two load as if they were one.
    """

    def __init__(self, file: IO[bytes], head: tuple[object, ...], chunks: Sequence[Sequence[Call]]) -> None:
        common = []
        if len(chunks) > 1:
            with _naming(_arguments(chunks[0])):
                first = _memo_of(chunks[0])
            with _naming(_arguments(chunks[-1])):
                last = _memo_of(chunks[-1])
            common = [each for _, each in sorted(first[key] for key in first.keys() & last.keys())]
        self._first = _Pickler(file)
        with _naming(zip(("the function", "the initializer", "initargs"), head, strict=False)):
            self._shared = _dump((*head, common), self._first)

    def dump(self, chunk: Sequence[Call], file: IO[bytes]) -> None:
        with _naming(_arguments(chunk)):
            _dump(chunk, _ChunkPickler(file, self._shared, self._first.globals_ref))


def _arguments(chunk: Sequence[Call]) -> Iterator[tuple[str, object]]:
    for args, kwargs in chunk:
        yield from ((f"argument {name}", each) for name, each in (*enumerate(args, 1), *kwargs.items()))


@contextlib.contextmanager
def _naming(parts: Iterator[tuple[str, object]]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        steps, culprit, seen = [], None, set()
        for _ in range(MAX_DEPTH):
            fresh = (part for part in islice(parts, MAX_PARTS) if id(part[1]) not in seen)
            if not (found := next((part for part in fresh if not _can_pickle(part[1])), None)):
                break
            step, culprit = found
            steps.append(step)
            seen.add(id(culprit))
            parts = _parts_of(culprit)
        if not steps and isinstance(error, OSError):  # of the file
            raise
        what = f"{' > '.join(steps)}, which is {object.__repr__(culprit)}" if steps else "the call"
        raise UnpicklableError(
            f"Cannot pickle {what}: {error}. Make that object inside the function."
        ) from error


def _can_pickle(value: object) -> bool:
    try:
        _Pickler(_Nowhere()).dump(value)
    except Exception:
        return False
    return True


def _parts_of(value: object) -> Iterator[tuple[str, object]]:
    if inspect.isfunction(value):
        with contextlib.suppress(ValueError):  # a variable of its closure is not set yet
            used = inspect.getclosurevars(value)
            yield from (
                (f"variable {name}", each) for name, each in {**used.globals, **used.nonlocals}.items()
            )
    elif inspect.ismethod(value):
        yield "self", value.__self__
    elif isinstance(value, Mapping):
        yield from ((f"item {key!r:.50}", each) for key, each in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"item {index}", each) for index, each in enumerate(value))
    yield from ((f"attribute {name}", each) for name, each in getattr(value, "__dict__", {}).items())


class _ResultUnpickler(pickle.Unpickler):
    """cloudpickle would replace the methods of a script's class with the copies that come back."""

    def find_class(self, module: str, name: str) -> Any:
        found: Callable[..., object] = super().find_class(module, name)
        if module.startswith("cloudpickle") and name == "_class_setstate":
            return lambda cls, state: cls if cls in _sent_classes else found(cls, state)
        return found


def load(file: io.BytesIO) -> Any:
    return _ResultUnpickler(file).load()
