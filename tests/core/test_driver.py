"""The order that every driver keeps: step, commit, and only then perform."""

import pytest

from tests.simulation.harness import job, policy_of
from tidemill.core import effects, events
from tidemill.core.driver import Driver
from tidemill.core.step import Core
from tidemill.model.jobs import Submission

SUBMITTED = events.Submitted([Submission(1, job(), "ada", False, 0.0)])


class RecordingDriver(Driver):
    def __init__(self):
        super().__init__(Core(policy_of(), 0.0, seed=0))
        self.calls = []

    def commit(self, step):
        self.calls.append(list(step.changes.jobs))

    def on_committed(self, step):
        self.calls.append("committed")

    def perform(self, effect):
        self.calls.append(effect)

    def recover(self, error):
        self.calls.append(error)


def test_effects_are_performed_after_the_commit():
    driver = RecordingDriver()
    driver.inbox.append(SUBMITTED)
    step = driver.step(0.0, commit=driver.commit)
    assert effects.FetchOffers("pool") in step.effects
    assert (driver.calls, driver.inbox) == ([["1"], "committed", *step.effects], [])


def test_a_failed_commit_is_recovered_from_and_nothing_is_performed():
    def commit(step):
        raise OSError("the disk is full")

    driver = RecordingDriver()
    with pytest.raises(OSError) as raised:
        driver.step(0.0, [SUBMITTED], commit)
    assert driver.calls == [raised.value]
