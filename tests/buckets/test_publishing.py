"""Which endings send a job's outputs to `--output-to`."""

import pytest

from tidemill.controller.buckets.node_route import _publishes
from tidemill.model.jobs import Ending, JobRecord, Outcome, Slot, Submission
from tidemill.model.spec import JobSpec
from tidemill.protocol.messages import Ended


@pytest.mark.parametrize(
    ("peer", "is_asked", "publishes"),
    [(Outcome.EXITED, True, True), (None, False, False), (Outcome.STOPPED, True, False)],
    ids=["for its peer's failure", "after the backup", "for a peer that was stopped after the backup"],
)
def test_a_stopped_rank_publishes_only_if_its_job_will_not_run_again(peer, is_asked, publishes):
    spec = JobSpec(("true",), nodes=2, output_to="s3://bucket/out")
    slots = [
        Slot("1", 0, "node-1", attempt=1, stop_asked=is_asked),
        Slot("1", 1, "node-2", attempt=1, ending=peer and Ending(peer, 1, 0.0)),
    ]
    job = JobRecord("1", Submission(1, spec, "ada", False, 0.0), 0, 0.0, slots=slots)
    assert _publishes(job, Ended(slots[0].key, Outcome.STOPPED, 143, 0.0)) is publishes
