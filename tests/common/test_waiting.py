import time

import pytest

from tidemill.common.waiting import Backoff, polls


@pytest.fixture
def clock(monkeypatch):
    steps = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: sum(steps))
    monkeypatch.setattr(time, "sleep", steps.append)


def test_pauses_grow_to_the_longest_and_start_again_after_a_reset():
    backoff = Backoff(1, 5)
    assert [backoff.next_s() for _ in range(5)] == [1, 2, 4, 5, 5]
    backoff.reset()
    assert backoff.next_s() == 1


def test_the_last_poll_comes_when_the_time_is_up(clock):
    assert [time.monotonic() for _ in polls(10, Backoff(1, 4))] == [0, 1, 3, 7, 11]


def test_there_is_one_poll_even_with_no_time(clock):
    assert [time.monotonic() for _ in polls(0, 1)] == [0]


def test_the_time_that_a_poll_takes_counts_towards_the_interval(clock):
    starts = []
    for _ in polls(4, 2):
        starts.append(time.monotonic())
        time.sleep(1)
    assert starts == [0, 2, 4]
