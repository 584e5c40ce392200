"""The numbers that homes give out after they were restored from different backups."""

import itertools

from tests.simulation.clock import START_S
from tidemill.model.changes import Changes
from tidemill.model.jobs import JobRecord, Submission
from tidemill.model.restores import SKIPPED_NUMBERS
from tidemill.model.spec import JobSpec
from tidemill.store import restores
from tidemill.store.store import Store


def first_number(last_job_at, restored_at):
    store = Store(None)
    submission = Submission(1, JobSpec(("true",)), "ada", False, last_job_at)
    store.commit(Changes([submission], {"1": JobRecord("1", submission, 0, last_job_at)}))
    restores.mark_restored(store.database, restored_at, raise_epoch=True)
    number = store.next_number()
    store.close()
    return number


def test_restores_of_different_backups_count_in_different_ranges():
    moments = [START_S, START_S + 600, START_S + 1200]
    firsts = sorted(first_number(at, at + 3600) for at in moments)
    assert firsts[0] > SKIPPED_NUMBERS
    assert all(later - earlier >= 6000 for earlier, later in itertools.pairwise(firsts))


def test_a_second_restore_of_one_backup_starts_above_the_first():
    firsts = [first_number(START_S, START_S + hours * 3600) for hours in range(0, 100, 7)]
    assert firsts == sorted(set(firsts))
