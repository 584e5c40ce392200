"""Which sites a restored home waits for."""

from tests.simulation.controller.simulated_controller import SITE
from tests.simulation.harness import Simulation, job
from tidemill.core import after_restore


def test_a_job_from_the_backup_waits_for_a_region_that_has_left_the_config():
    sim = Simulation()
    (job_id,) = sim.submit(job(600))
    sim.until_running(1)
    progress = sim.state.after_restore
    progress.sites["former"] = None
    for first_new_job, awaited in ((int(job_id) + 1, "former"), (int(job_id), "")):
        progress.restore = progress.restore._replace(first_job=first_new_job)
        assert after_restore.blocking_site(sim.state, [SITE], ["pool"]) == awaited
