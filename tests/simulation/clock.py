"""A virtual clock, and the things that are to happen on it."""

import heapq
import itertools
import random

START_S = 1_800_000_000.0


class Clock:
    def __init__(self, seed):
        self.now = START_S
        self.random = random.Random(seed)
        self._heap = []
        self._numbers = itertools.count()
        self._failure = None

    def after(self, delay_s, action, *arguments):
        heapq.heappush(self._heap, (self.now + max(0.0, delay_s), next(self._numbers), action, arguments))

    def chance(self, probability):
        return probability > 0 and self.random.random() < probability

    def fail(self, error):
        """Ends the run. The controller catches what is raised within it, and carries on."""
        self._failure = self._failure or error

    def raise_failure(self):
        if self._failure:
            raise self._failure

    def run(self, for_s, until=None):
        """Returns whether `until` came true. An action may call this too, to wait as a thread would."""
        end = self.now + for_s
        while self._heap and self._heap[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(self._heap)
            action(*arguments)
            if self._failure:
                raise self._failure
            if until and until():
                return True
        self.now = max(self.now, end)
        return bool(until and until())
