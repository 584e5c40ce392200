"""Tasks of one role, on machines of one type and zone."""

from __future__ import annotations

import threading
from contextlib import suppress

from tidemill.client.connection import escape
from tidemill.cluster.errors import UsageError
from tidemill.cluster.launcher import Launcher
from tidemill.cluster.task import ParentRun, Task
from tidemill.cluster.task_group import TaskGroup
from tidemill.common.waiting import Backoff
from tidemill.model.errors import TidemillError

CHECK_EVERY_S, LONGEST_PAUSE_S = 0.25, 2.0


class Job(TaskGroup):
    _task_class = Task

    def __init__(self, run: ParentRun, claim: Launcher) -> None:  # `claim` is a released name
        self.name = claim.job_name
        self._run, self._machines = run, claim
        self.tasks = [self._task_class(self, claim, index) for index in range(claim.count)]
        self._is_terminated = False
        self._detached: threading.Event | None = None  # None while nothing keeps the tasks from expiring
        self._lock = threading.Lock()

    def _all_tasks(self) -> list[Task]:
        return self.tasks

    def stop(self, wait: bool = True) -> None:
        """Ends its processes and stops its machines, which keep their disks. Spot machines are terminated."""
        self.detach()
        self._machines.stop()
        if wait:
            self._machines.wait_until_ended(may_be_stopped=True)

    def terminate(self, wait: bool = True) -> None:
        """Gives its machines back for good, with their disks. It waits for the provider to confirm that."""
        if not self._is_terminated:
            self.detach()
            self._machines.release()
            self._is_terminated = True
        if wait:
            self._machines.wait_until_ended(may_be_stopped=False)

    def detach(self) -> None:
        """Lets go, as the script's end would: commands go on, and an idle task expires in time."""
        if self._detached:
            self._detached.set()
        with self._lock:
            self._detached = None
            for task in self.tasks:
                task.initialized = False
                task._connection.detach()

    def _refuse_if_terminated(self) -> None:
        if self._is_terminated:
            raise UsageError(f"The job {self.name} was terminated. Call make_job for a new one.")

    def _keep_alive(self) -> None:
        """From now on a session stays open to each task, so that none expires under a living script."""
        self._refuse_if_terminated()
        if self._detached is None:
            with self._lock:
                if self._detached is None:
                    self._detached = threading.Event()
                    threading.Thread(
                        target=self._keep_sessions_open, args=(self._detached,), daemon=True
                    ).start()

    def _keep_sessions_open(self, detached: threading.Event) -> None:
        connection = self._machines.client.connection.without_autostart()
        backoff = Backoff(CHECK_EVERY_S, LONGEST_PAUSE_S)
        while not detached.wait(backoff.next_s()):
            closed = [task for task in self.tasks if not task._connection.is_open]
            if not closed:
                backoff.reset()
            with suppress(TidemillError):
                path = f"/holds/{escape(self._machines.name)}"
                ranks = connection.call("GET", path, resend=False)["tasks"] if closed else []
                running = {each["rank"] for each in ranks if each["running"]}
                for task in closed:
                    with self._lock:
                        if task.id in running and not detached.is_set():
                            task._connection.keep_open()

    @property
    def _first(self) -> Task:
        if not self.tasks:
            raise UsageError(f"The job {self.name} has no tasks.")
        return self.tasks[0]

    @property
    def ip(self) -> str:
        return self._first.ip

    @property
    def public_ip(self) -> str:
        return self._first.public_ip

    @property
    def port(self) -> int:
        return self._first.port

    @property
    def public_port(self) -> int:
        return self._first.public_port

    @property
    def connect_instructions(self) -> str:
        return self._first.connect_instructions

    @property
    def logdir(self) -> str:
        return self._run.logdir
