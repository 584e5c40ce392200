"""Tidemill: a job queue that rents its own machines."""

from tidemill.version import __version__

# Every command imports this package, so nothing else is loaded until it is asked for.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from tidemill.client.client import Client
    from tidemill.client.job import Job
    from tidemill.executor.executor import Executor
    from tidemill.executor.future import JobFuture
    from tidemill.executor.results import JobError
    from tidemill.model.errors import InputError, NotFoundError, TidemillError, UnavailableError

__all__ = [
    "Client",
    "Executor",
    "InputError",
    "Job",
    "JobError",
    "JobFuture",
    "NotFoundError",
    "TidemillError",
    "UnavailableError",
    "__version__",
]

_MODULES = {
    "Client": "client.client",
    "Executor": "executor.executor",
    "Job": "client.job",
    "JobError": "executor.results",
    "JobFuture": "executor.future",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'model.errors')}"), name)


def __dir__() -> "list[str]":
    return sorted({*globals(), *__all__})
