"""One process on the virtual clock: its event loop, its threads, its sleeps and its death."""

import asyncio
import math
from collections import deque

TIMER_LATENESS_S = 0.001
ASLEEP_POLL_S = 3600.0


class Killed(BaseException):
    """Unwinds the code of a process that has died. Not an Exception, so that nothing handles it."""


class Process(asyncio.AbstractEventLoop):
    """As on Linux, its monotonic clock and its timers stand still while it sleeps."""

    def __init__(self, clock, environment, on_resume):
        self._clock, self._environment, self._on_resume = clock, environment, on_resume
        self.is_dead = False
        self.asleep_since = None
        self._origin_s = clock.now  # moves on by the length of each sleep
        self._ready, self._overdue, self._tasks = deque(), [], {}
        self._is_running = self._is_due = False
        self._endless_wait = None

    # What asyncio needs of a loop

    def time(self):
        return (self.asleep_since or self._clock.now) - self._origin_s

    def call_soon(self, callback, *arguments, context=None):
        handle = asyncio.Handle(callback, arguments, self, context)
        self._ready.append(handle)
        if not (self._is_running or self._is_due):
            self._is_due = True
            self._clock.after(0, self.run_ready)
        return handle

    def call_later(self, delay_s, callback, *arguments, context=None):
        return self.call_at(self.time() + delay_s, callback, *arguments, context=context)

    def call_at(self, when, callback, *arguments, context=None):
        handle = asyncio.TimerHandle(when, callback, arguments, self, context)
        if when == math.inf:
            self._endless_wait = handle
        else:
            self._arm(handle)
        return handle

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, work, **options):
        task = asyncio.Task(work, loop=self, **options)
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)
        return task

    def call_exception_handler(self, context):
        if not self.is_dead:
            self._clock.fail(context.get("exception") or AssertionError(context["message"]))

    def get_debug(self):
        return False

    def is_closed(self):
        return False

    def _timer_handle_cancelled(self, handle):
        pass

    # What the simulation does to it

    def call(self, action, *arguments):
        """Runs the action at once, as if from the loop. Its result is None if the process dies in it."""
        was_running, self._is_running = self._is_running, True
        with self._environment.of(self):
            asyncio._set_running_loop(self)
            try:
                if not (was_running or self.is_dead):
                    self._on_resume()
                return action(*arguments)
            except Killed:
                return None
            finally:
                if not was_running:
                    self._drain()
                    self._is_running = False
                    asyncio._set_running_loop(None)

    def run_ready(self):
        self._is_due = False
        if self._ready and (self.is_dead or not self.asleep_since):
            self.call(lambda: None)

    def end_endless_wait(self):
        """Lets a wait with an infinite timeout time out."""
        handle, self._endless_wait = self._endless_wait, None
        if handle:
            self._ready.append(handle)
            self.run_ready()

    def sleep(self):
        self.asleep_since = self._clock.now

    def wake(self):
        self._origin_s += self._clock.now - self.asleep_since
        self.asleep_since, overdue, self._overdue = None, self._overdue, []
        for handle in overdue:
            self._arm(handle)
        self.run_ready()

    def kill(self):
        """Its tasks are unwound, so that none runs at some later garbage collection."""
        self.is_dead = True
        if not self._is_running:
            self.call(lambda: None)

    # Threads

    async def in_thread(self, call, latency_s):
        """`latency_s()` passes before the call, which the process's death does not undo, and again after."""
        if self.is_dead:
            raise Killed
        future = self.create_future()

        def run():
            try:
                with self._environment.of(self):
                    outcome = future.set_result, call()
            except Exception as error:
                outcome = future.set_exception, error
            except Killed:
                return
            self.call_later(latency_s(), lambda: future.done() or outcome[0](outcome[1]))

        self._clock.after(latency_s(), run)
        return await future

    def block(self, for_s):
        """Everything else goes on while a thread waits."""
        until = self.time() + for_s
        while not self.is_dead and self.time() < until:
            wait_s = ASLEEP_POLL_S if self.asleep_since else until - self.time() + TIMER_LATENESS_S
            was_asleep = self.asleep_since
            self._clock.run(wait_s, lambda: self.is_dead or self.asleep_since != was_asleep)  # noqa: B023
        if self.is_dead:
            raise Killed

    def _arm(self, handle):
        self._clock.after(handle.when() - self.time() + TIMER_LATENESS_S, self._fire, handle)

    def _fire(self, handle):
        if handle.cancelled() or self.is_dead:
            return
        if self.asleep_since:
            self._overdue.append(handle)
        elif self.time() < handle.when():
            self._arm(handle)
        else:
            self._ready.append(handle)
            self.run_ready()

    def _drain(self):
        while self._ready or (self.is_dead and self._tasks):
            if not self._ready:
                for task in self._tasks:
                    task.cancel()
            handle = self._ready.popleft()
            if not handle.cancelled():
                handle._run()
