"""What a job and a run can do on all their tasks."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

from tidemill.cluster import progress
from tidemill.cluster.task import Task

_T = TypeVar("_T")
_G = TypeVar("_G", bound="TaskGroup")


class TaskGroup(progress.Named, ABC):
    @abstractmethod
    def _all_tasks(self) -> list[Task]: ...

    @abstractmethod
    def terminate(self, wait: bool = True) -> None: ...

    def __enter__(self: _G) -> _G:
        return self

    def __exit__(self, *_: object) -> None:
        self.terminate()

    # Task by task

    def wait_until_ready(self, parallel: bool = False) -> None:
        """The machines boot together in any case; `parallel` also runs their install scripts so."""
        if parallel:
            self.async_join(Task.wait_until_ready)
        else:
            for task in self._all_tasks():
                task.wait_until_ready()

    def run(self, cmd: str, *args: Any, **kwargs: Any) -> None:
        for task in self._all_tasks():
            task.run(cmd, *args, **kwargs)

    def run_async(self, cmd: str, *args: Any, **kwargs: Any) -> None:
        for task in self._all_tasks():
            task.run_async(cmd, *args, **kwargs)

    def upload(self, *args: Any, **kwargs: Any) -> None:
        for task in self._all_tasks():
            task.upload(*args, **kwargs)

    def file_write(self, *args: Any, **kwargs: Any) -> None:
        for task in self._all_tasks():
            task.file_write(*args, **kwargs)

    # All at once

    def run_async_join(self, cmd: str, *args: Any, **kwargs: Any) -> None:
        self.async_join(lambda task: task.run(cmd, *args, **kwargs))

    def upload_async(self, *args: Any, **kwargs: Any) -> None:
        self.async_join(lambda task: task.upload(*args, **kwargs))

    def run_and_capture_output(self, cmd: str, *args: Any, **kwargs: Any) -> list[str]:
        return self.async_join(lambda task: task.run_and_capture_output(cmd, *args, **kwargs))

    def interrupt(self) -> None:
        self.async_join(Task.interrupt)

    def async_join(self, task_fn: Callable[[Task], _T]) -> list[_T]:
        """Calls it for all tasks at once. When all have ended, returns the results or raises an error."""
        tasks = self._all_tasks()
        results: dict[int, _T] = {}
        errors: dict[int, BaseException] = {}

        def call(number: int) -> None:
            try:
                results[number] = task_fn(tasks[number])
            except BaseException as error:
                errors[number] = error

        threads = [threading.Thread(target=call, args=(n,), daemon=True) for n in range(len(tasks))]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        if errors:
            first, *others = sorted(errors)
            if others:
                progress.report(self.name, f"it also failed on {', '.join(tasks[n].name for n in others)}")
            raise errors[first]
        return [results[number] for number in range(len(tasks))]
