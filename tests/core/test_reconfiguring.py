"""Several sites, local pools, and edits of the config while work goes on."""

import pytest

from tests.simulation.controller.simulated_controller import SITE
from tests.simulation.harness import HOUR_S, OTHER_SITE, Simulation, job, offers_of, policy_of, pool_policy
from tidemill.core import events
from tidemill.model.machines import Fault
from tidemill.model.offers import Offer
from tidemill.model.policy import Budget, Limits
from tidemill.model.reasons import Why
from tidemill.providers.base import ProviderError

SMALL = ["c.small"]


def test_two_sites_of_one_account_leave_each_others_machines_alone():
    sim = Simulation(policy_of(pool_policy("a", SITE), pool_policy("b", "same account, by a profile")), SMALL)
    sim.submit(job(HOUR_S, pool="a"), job(HOUR_S, pool="b"))
    sim.until_running(2)
    sim.run(600)
    assert sim.cloud.calls["terminate"] == 0
    assert sim.finish() == {"succeeded": 2}


def test_a_spent_budget_holds_after_a_restart_while_another_site_is_slow_to_answer():
    pools = pool_policy("a", SITE), pool_policy("b", OTHER_SITE)
    sim = Simulation(policy_of(*pools, budget=Budget(Limits(daily_usd=0.01))), SMALL)
    sim.submit(job(HOUR_S, pool="b"))
    sim.run(900)
    sim.submit(job(pool="a"))
    sim.clouds[OTHER_SITE].answer_s = 30
    sim.controller.crash(down_s=1)
    sim.run(120)
    assert not sim.cloud.instances


@pytest.mark.parametrize("idle_timeout_s", [0, 300])
def test_a_gang_that_waits_in_a_local_pool_makes_no_stream_of_nodes(idle_timeout_s):
    sim = Simulation(policy_of(provider="local", max_nodes=2, idle_timeout_s=idle_timeout_s), SMALL)
    sim.submit(job(200, cpus=2))
    sim.until_running()
    sim.submit(job(cpus=2, nodes=2))
    sim.run(5)
    assert sim.state.nodes.last_number == 2
    assert sim.finish() == {"succeeded": 2}


@pytest.mark.parametrize("min_nodes", [0, 1])
def test_a_local_pool_whose_gpus_are_taken_waits_says_so_and_blocks_no_other(min_nodes):
    sim = Simulation()
    with_gpus = offers_of(["g.small"])[0]
    without = Offer("g.small", "on-demand", with_gpus.capacity._replace(milligpus=0), 0.0, "a")
    sim.controller.offers = {"gpu": [with_gpus], "cpu": [without]}
    sim.cloud.sold_out = lambda offer: offer.capacity.milligpus
    sim.configure(
        policy_of(pool_policy("gpu", SITE, "local", min_nodes=min_nodes), pool_policy("cpu", SITE, "local"))
    )
    (waiting,) = sim.submit(job(gpus=1, pool="gpu"))
    sim.run(10)
    assert sim.state.nodes.last_number <= 2
    assert "InsufficientInstanceCapacity" in sim.reason(waiting)
    sim.submit(job(pool="cpu"))
    sim.until_running(within_s=90)
    sim.cloud.sold_out = lambda offer: False
    assert sim.run(600, lambda: sim.states() == {"succeeded": 2})


@pytest.mark.parametrize("lower", [{"max_nodes": 2}, {"budget": Budget(Limits(hourly_usd=0.2))}])
def test_a_lowered_cap_drains_the_fleet_although_a_backlog_keeps_it_busy(lower):
    sim = Simulation(policy_of(max_nodes=6), SMALL)
    sim.submit(job(100, cpus=2, array=60))
    sim.until_running(6)
    sim.configure(policy_of(**{"max_nodes": 6, **lower}))
    sim.run(300)
    assert len(sim.cloud.alive) == 2
    assert sim.finish() == {"succeeded": 60}
    assert (len(sim.cloud.instances), len(sim.spawns)) == (6, 60)


def test_machines_that_the_pool_may_no_longer_rent_are_neither_resumed_nor_given_more_jobs():
    sim = Simulation(policy_of(idle_timeout_s=10, keep_stopped_s=HOUR_S), ["c.medium"])
    sim.submit(job(60, cpus=4), job(2000, cpus=3))
    sim.run(600)
    sim.controller.offers = {"pool": offers_of(SMALL)}  # as by a lower max_price, or other instance_types
    sim.configure(sim.policy)
    (later,) = sim.submit(job(array=5))
    assert sim.finish() == {"succeeded": 7}
    assert {sim.instance_of(f"{later}.{n}").offer.instance_type for n in range(5)} == {"c.small"}


def test_mended_settings_bring_back_the_types_that_were_unsupported():
    sim = Simulation(types=SMALL)
    sim.cloud.sold_out = refuse_as_unsupported
    sim.submit(job())
    sim.run(60)
    sim.cloud.sold_out = lambda offer: False
    sim.configure(policy_of(config_hash="mended"))
    sim.until_running(within_s=120)


def refuse_as_unsupported(offer):
    raise ProviderError(Fault.UNSUPPORTED, "The requested configuration is currently not supported")


def test_min_nodes_is_no_reason_to_launch_for_jobs_that_were_cancelled():
    sim = Simulation(policy_of(min_nodes=1), SMALL)
    sim.run(120)
    sim.cloud.refusing = Fault.THROTTLED
    ids = sim.submit(job(cpus=2, array=10))
    sim.run(20)
    sim.tell(events.CancelAsked(ids, Why.CANCELLED(user="ada")))
    sim.cloud.refusing = None
    sim.run(120)
    assert len(sim.cloud.instances) == 1


def test_a_launch_that_was_never_sent_is_dropped_after_a_restart_if_its_job_is_gone():
    sim = Simulation(types=SMALL)
    ids = sim.submit(job())
    assert sim.run(20, lambda: sim.state.nodes)
    sim.tell(events.CancelAsked(ids, Why.CANCELLED(user="ada")))
    sim.controller.crash(down_s=1)
    sim.finish()
    assert not sim.cloud.instances


def test_a_hold_comes_back_although_one_of_its_machines_was_replaced_in_another_zone():
    sim = Simulation(types=SMALL)
    (first,) = sim.submit(job(hold="pair", nodes=2))
    sim.until_running(2)
    sim.cloud.terminate([sim.instance_of(first, rank=1).id])
    sim.cloud.sold_out = lambda offer: offer.zone == "a"
    sim.run(300)
    sim.tell(events.HoldRevived("pair"))
    sim.until_running(2)
    sim.tell(events.CancelAsked([first], Why.CANCELLED(user="ada")))
    sim.run(300)
    sim.cloud.sold_out = lambda offer: False
    sim.submit(job(hold="pair", nodes=2))
    sim.until_running(2)
    assert len(sim.cloud.instances) == 3


def test_failed_boots_count_against_a_job_only_in_a_row():
    sim = Simulation(types=SMALL)
    sim.cloud.boot_fault_for = lambda order: "setup" if len(sim.cloud.instances) % 2 == 0 else ""
    (long,) = sim.submit(job(HOUR_S))
    for attempt in range(1, 4):
        assert sim.run(HOUR_S, lambda: len(sim.spawns) == attempt)  # noqa: B023
        sim.cloud.terminate([sim.instance_of(long).id])
    assert sim.finish() == {"succeeded": 1}
