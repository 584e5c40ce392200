"""Looking at the core must not change what it does."""

import pytest

from tests.simulation.seeded.run import SeededRun
from tidemill.controller.views import fleet_views
from tidemill.core.queries import JobRequirements
from tidemill.core.step import Core


def ask_everything(queries, now):
    explainer = queries.explainer()
    for job in queries.jobs.values():
        explainer.reason(job)
        queries.job_cost_usd(job, now)
        requirements = JobRequirements.of(job.spec, job.submission.user, False)
        queries.beyond_budget(requirements)
        queries.placement(requirements.pools(queries.policy), requirements)
    for node in queries.nodes.values():
        fleet_views.node_view(queries, node)
    for name in queries.policy.pools:
        queries.pool_status(name)
    queries.warnings()
    queries.spent(now)
    queries.cost_margin((), 0.0)
    queries.estimated_periods(())


@pytest.mark.parametrize("seed", range(8))
def test_queries_change_no_decision(seed, monkeypatch):
    unobserved, real = SeededRun(seed).run().trace.hexdigest(), Core.step

    def step(core, happened, now):
        sites = list(core.queries.sites)
        ask_everything(core.queries, now)
        assert list(core.queries.sites) == sites
        return real(core, happened, now)

    monkeypatch.setattr(Core, "step", step)
    assert SeededRun(seed).run().trace.hexdigest() == unobserved
