"""Several sites, local pools, and edits of the config while work goes on."""

import pytest

from tests.simulation.shell import SITE
from tests.simulation.world import HOUR_S, OTHER_SITE, World, job, offers_of, policy_of
from tidemill.core import events
from tidemill.model.machines import Fault
from tidemill.model.offers import Offer
from tidemill.model.policy import Budget, Limits, PoolPolicy
from tidemill.providers.base import ProviderError

SMALL = ["c.small"]


def test_two_sites_of_one_account_leave_each_others_machines_alone():
    world = World(policy_of(PoolPolicy("a", SITE), PoolPolicy("b", "same account, by a profile")), SMALL)
    world.submit(job(HOUR_S, pool="a"), job(HOUR_S, pool="b"))
    world.until_running(2)
    world.run(600)
    assert world.cloud.calls["terminate"] == 0
    assert world.finish() == {"succeeded": 2}


def test_a_spent_budget_holds_after_a_restart_while_another_site_is_slow_to_answer():
    pools = PoolPolicy("a", SITE), PoolPolicy("b", OTHER_SITE)
    world = World(policy_of(*pools, budget=Budget(Limits(daily_usd=0.01))), SMALL)
    world.submit(job(HOUR_S, pool="b"))
    world.run(900)
    world.submit(job(pool="a"))
    world.clouds[OTHER_SITE].answer_s = 30
    world.shell.crash(down_s=1)
    world.run(120)
    assert not world.cloud.instances


@pytest.mark.parametrize("idle_timeout_s", [0, 300])
def test_a_gang_that_waits_in_a_local_pool_makes_no_stream_of_nodes(idle_timeout_s):
    world = World(policy_of(is_local=True, max_nodes=2, idle_timeout_s=idle_timeout_s), SMALL)
    world.submit(job(200, cpus=2))
    world.until_running()
    world.submit(job(cpus=2, nodes=2))
    world.run(5)
    assert world.state.nodes_ever == 2
    assert world.finish() == {"succeeded": 2}


@pytest.mark.parametrize("min_nodes", [0, 1])
def test_a_local_pool_whose_gpus_are_taken_waits_says_so_and_blocks_no_other(min_nodes):
    world = World()
    with_gpus = offers_of(["g.small"])[0]
    without = Offer("g.small", "on-demand", with_gpus.capacity._replace(milligpus=0), 0.0, "a")
    world.shell.offers = {"gpu": [with_gpus], "cpu": [without]}
    world.cloud.sold_out = lambda offer: offer.capacity.milligpus
    world.configure(
        policy_of(PoolPolicy("gpu", SITE, True, min_nodes=min_nodes), PoolPolicy("cpu", SITE, True))
    )
    (waiting,) = world.submit(job(gpus=1, pool="gpu"))
    world.run(10)
    assert world.state.nodes_ever <= 2
    assert "InsufficientInstanceCapacity" in world.reason(waiting)
    world.submit(job(pool="cpu"))
    world.until_running(within_s=90)
    world.cloud.sold_out = lambda offer: False
    assert world.run(600, lambda: world.states() == {"succeeded": 2})


@pytest.mark.parametrize("lower", [{"max_nodes": 2}, {"budget": Budget(Limits(hourly_usd=0.2))}])
def test_a_lowered_cap_drains_the_fleet_although_a_backlog_keeps_it_busy(lower):
    world = World(policy_of(max_nodes=6), SMALL)
    world.submit(job(100, cpus=2, array=60))
    world.until_running(6)
    world.configure(policy_of(**{"max_nodes": 6, **lower}))
    world.run(300)
    assert len(world.cloud.alive) == 2
    assert world.finish() == {"succeeded": 60}
    assert (len(world.cloud.instances), len(world.spawns)) == (6, 60)


def test_machines_that_the_pool_may_no_longer_rent_are_neither_resumed_nor_given_more_jobs():
    world = World(policy_of(idle_timeout_s=10, keep_stopped_s=HOUR_S), ["c.medium"])
    world.submit(job(60, cpus=4), job(2000, cpus=3))
    world.run(600)
    world.shell.offers = {"pool": offers_of(SMALL)}  # as by a lower max_price, or other instance_types
    world.configure(world.policy)
    (later,) = world.submit(job(array=5))
    assert world.finish() == {"succeeded": 7}
    assert {world.instance_of(f"{later}.{n}").offer.instance_type for n in range(5)} == {"c.small"}


def test_mended_settings_bring_back_the_types_that_were_unsupported():
    world = World(types=SMALL)
    world.cloud.sold_out = refuse_as_unsupported
    world.submit(job())
    world.run(60)
    world.cloud.sold_out = lambda offer: False
    world.configure(policy_of(config_hash="mended"))
    world.until_running(within_s=120)


def refuse_as_unsupported(offer):
    raise ProviderError(Fault.UNSUPPORTED, "The requested configuration is currently not supported")


def test_min_nodes_is_no_reason_to_launch_for_jobs_that_were_cancelled():
    world = World(policy_of(min_nodes=1), SMALL)
    world.run(120)
    world.cloud.refusing = Fault.THROTTLED
    ids = world.submit(job(cpus=2, array=10))
    world.run(20)
    world.tell(events.CancelAsked(ids, "a mistake"))
    world.cloud.refusing = None
    world.run(120)
    assert len(world.cloud.instances) == 1


def test_a_launch_that_was_never_sent_is_dropped_after_a_restart_if_its_job_is_gone():
    world = World(types=SMALL)
    ids = world.submit(job())
    assert world.run(20, lambda: world.state.nodes)
    world.tell(events.CancelAsked(ids, "a mistake"))
    world.shell.crash(down_s=1)
    world.finish()
    assert not world.cloud.instances


def test_a_hold_comes_back_although_one_of_its_machines_was_replaced_in_another_zone():
    world = World(types=SMALL)
    (first,) = world.submit(job(hold="pair", nodes=2))
    world.until_running(2)
    world.cloud.terminate([world.instance_of(first, rank=1).id])
    world.cloud.sold_out = lambda offer: offer.zone == "a"
    world.run(300)
    world.tell(events.HoldRevived("pair"))
    world.until_running(2)
    world.tell(events.CancelAsked([first], "enough for today"))
    world.run(300)
    world.cloud.sold_out = lambda offer: False
    world.submit(job(hold="pair", nodes=2))
    world.until_running(2)
    assert len(world.cloud.instances) == 3


def test_failed_boots_count_against_a_job_only_in_a_row():
    world = World(types=SMALL)
    world.cloud.flaw_for = lambda order: "setup" if len(world.cloud.instances) % 2 == 0 else ""
    (long,) = world.submit(job(HOUR_S))
    for attempt in range(1, 4):
        assert world.run(HOUR_S, lambda: len(world.spawns) == attempt)  # noqa: B023
        world.cloud.terminate([world.instance_of(long).id])
    assert world.finish() == {"succeeded": 1}
