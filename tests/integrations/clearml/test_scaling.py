import pytest

from tidemill.integrations.clearml import scaling
from tidemill.integrations.clearml.scaling import Phase, QueueScaler, Worker
from tidemill.integrations.importers.clearml_file import QueueEntry

MAX_IDLE_S, MAX_SPIN_UP_S = 300, 1800


@pytest.fixture
def scaler():
    return QueueScaler([QueueEntry("a", 2), QueueEntry("b", 3)], MAX_IDLE_S, MAX_SPIN_UP_S)


def decide(scaler, tasks, *workers, others_idle=0, now=0):
    """Each worker is (resource, phase, ...), and its job's id is its place in the list."""
    workers = [Worker(str(number), *worker) for number, worker in enumerate(workers)]
    decision = scaler.decide([f"task{number}" for number in range(tasks)], workers, others_idle, now)
    return dict(decision.start), [worker.job_id for worker in decision.cancel]


STALLED = (Phase.WAITING, scaling.STALLED_AFTER_S)


@pytest.mark.parametrize(
    ("tasks", "workers", "start", "cancel"),
    [
        (0, [], {}, []),
        (3, [], {"a": 2, "b": 1}, []),
        (99, [("a", Phase.BUSY)], {"a": 1, "b": 3}, []),
        (4, [("a", Phase.WAITING), ("a", Phase.BOOTING), ("b", Phase.STARTING), ("b", Phase.IDLE)], {}, []),
        (1, [("a", Phase.STARTING, MAX_SPIN_UP_S + 1)], {"a": 1}, []),
        (2, [("a", Phase.SILENT), ("b", Phase.SILENT, scaling.MAX_SILENCE_S + 1)], {"a": 1}, []),
        (1, [("a", *STALLED)], {"b": 1}, ["0"]),
        (0, [("a", *STALLED)], {}, ["0"]),
        (2, [("a", *STALLED), ("b", *STALLED)], {}, []),
        (3, [("a", *STALLED), ("b", *STALLED)], {"a": 1}, []),
        (1, [("a", Phase.WAITING), ("a", Phase.WAITING)], {}, ["1"]),
        (0, [("a", Phase.BOOTING), ("a", Phase.BOOTING, 0, True)], {}, ["1"]),
        (0, [("a", Phase.STARTING, 1e6), ("a", Phase.IDLE, 1e6), ("b", Phase.BUSY, 1e6)], {}, []),
    ],
)
def test_what_a_backlog_needs(scaler, tasks, workers, start, cancel):
    assert decide(scaler, tasks, *workers) == (start, cancel)


def test_a_sold_out_resource_is_last_for_a_while(scaler):
    decide(scaler, 1, ("a", *STALLED))
    assert decide(scaler, 4, now=1) == ({"b": 3, "a": 1}, [])
    assert decide(scaler, 1, now=scaling.SKIP_STALLED_S) == ({"a": 1}, [])


def test_a_boot_that_nobody_needs_is_cancelled_after_the_idle_time(scaler):
    decide(scaler, 1)
    assert decide(scaler, 0, ("a", Phase.BOOTING), now=MAX_IDLE_S) == ({}, [])
    assert decide(scaler, 0, ("a", Phase.BOOTING), now=MAX_IDLE_S + 1) == ({}, ["0"])


def test_an_idle_worker_that_is_not_ours_gets_one_turn(scaler):
    assert decide(scaler, 2, others_idle=1) == ({"a": 1}, [])
    assert decide(scaler, 2, ("a", Phase.BOOTING), others_idle=1, now=scaling.WAIT_FOR_OTHERS_S) == (
        {"a": 1},
        [],
    )


def test_workers_that_always_fail_cost_few_machines_a_day(scaler):
    launches, live = 0, []
    for now in range(0, 24 * 3600, 30):
        for worker in live:
            scaler.failed(worker.resource, worker.job_id, now)
        resources = list(scaler.decide(["task"] * 50, [], 0, now).start.elements())
        live = [Worker(f"{now}-{n}", resource, Phase.STARTING) for n, resource in enumerate(resources)]
        assert not scaler.decide(["task"] * 50, live, 0, now).start
        launches += len(live)
    assert launches == 5 + 2 * 7  # the first round, then seven single tries of each resource


def test_a_failing_resource_is_passed_over_and_trusted_again_once_a_new_worker_has_a_task(scaler):
    decide(scaler, 1, ("a", Phase.STARTING))
    scaler.failed("a", "0", now=0)
    assert decide(scaler, 1, now=30) == ({"b": 1}, [])
    assert decide(scaler, 9, now=30) == ({"b": 3, "a": 1}, [])
    assert decide(scaler, 2, ("b", Phase.BUSY), ("a", Phase.BUSY), now=40) == ({"a": 1, "b": 1}, [])
