"""The virtual clock, with the seeded chance and the first failure of a simulation."""

import random

from tidemill.sim.clock import VirtualClock

START_S = 1_800_000_000.0


class Clock(VirtualClock):
    def __init__(self, seed):
        super().__init__(START_S)
        self.random = random.Random(seed)
        self._failure = None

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
        while self.next_at() <= end:
            self.run_next()
            if self._failure:
                raise self._failure
            if until and until():
                return True
        self.now = max(self.now, end)
        return bool(until and until())
