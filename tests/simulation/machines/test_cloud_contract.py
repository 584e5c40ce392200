"""The simulated cloud and the test cloud behave alike through a provider: in states, times and bills."""

import dataclasses
from types import SimpleNamespace

import pytest

from tests.providers.rig import EC2_POOL, Rig
from tests.simulation.clock import Clock
from tests.simulation.harness import offers_of
from tests.simulation.machines.cloud import FaultyCloud
from tidemill.model.machines import Fault, LaunchOrder
from tidemill.model.offers import ON_DEMAND, SPOT
from tidemill.providers.base import ProviderError

HOUR_S = 3600
PENDING_S, LEAVING_S = 100, 300
# The test cloud's clock also runs by itself, and EC2 states whole seconds.
SLACK_S = 30
VCPUS = 2
MAX_PRICE = 5.0


class StandIn:
    def launch(self, market=ON_DEMAND, count=1):
        return [each.instance_id for each in self.provider.launch(self.prepare(market, count))]

    def running(self, market=ON_DEMAND):
        (instance_id,) = self.launch(market)
        self.advance(PENDING_S + 1)
        return instance_id

    def stopped(self):
        instance_id = self.running()
        self.provider.stop([instance_id])
        self.advance(LEAVING_S + 1)
        return instance_id

    def listed(self, instance_id):
        machines = self.provider.machines([instance_id])
        return next((each for each in machines if each.instance_id == instance_id), None)

    def state(self, instance_id):
        return self.listed(instance_id).state.value

    def states_through(self, instance_id, for_s):
        first = self.state(instance_id)
        self.advance(for_s + 1)
        return first, self.state(instance_id)


class OverHttp(StandIn):
    """The test cloud, through the real EC2 provider."""

    def __init__(self, cloud, folder):
        cloud.sell_only("c6a.large")
        cloud.pending_s, cloud.stopping_s = PENDING_S, LEAVING_S
        self._cloud, self._rig = (
            cloud,
            Rig(folder, EC2_POOL | {"market": "spot-first", "max_price": MAX_PRICE}),
        )
        self.provider, self.offer = self._rig.provider, self._rig.offer
        self.now, self.advance, self.bill_usd = cloud.now, cloud.advance, cloud.bill_usd
        self.set_spot_price = cloud.set_spot_price
        self.power_off, self.sell_out, self.set_quota = cloud.power_off, cloud.sell_out, cloud.set_quota

    def prepare(self, market, count):
        return self._rig.prepare(count, market=market)

    def reclaim(self, instance_id):
        self._cloud.reclaim(instance_id)

    def list_late(self, by_s):
        self._cloud.visibility_delay_s = by_s

    def fail_next_boot(self):
        self._cloud.boot_failures.append("Server.InternalError")


class Simulated(StandIn):
    def __init__(self):
        self._clock = Clock(0)
        self.provider = cloud = FaultyCloud(self._clock)
        cloud.pending_s, cloud.boot_s, cloud.shutdown_s = PENDING_S, (HOUR_S,) * 2, (LEAVING_S,) * 2
        cloud.lease_s = 100 * HOUR_S
        self.advance, self.bill_usd = self._clock.run, cloud.bill_usd
        self.set_spot_price = cloud.set_spot_price

    def now(self):
        return self._clock.now

    def offer(self, market):
        offer = next(each for each in offers_of(["c.small"]) if each.market == market)
        return dataclasses.replace(offer, address_hourly_usd=0.005)

    def prepare(self, market, count):
        name = self._clock.random.randbytes(4).hex()
        return self.provider.prepare(
            SimpleNamespace(max_price=MAX_PRICE),
            LaunchOrder(name, name, "", "pool", self.offer(market), 1, count, ""),
        )

    def power_off(self, instance_id):
        self.provider.power_off(self.provider.instances[instance_id])

    def reclaim(self, instance_id):
        self.provider.reclaim(self.provider.instances[instance_id], notice_s=0)
        self.advance(0)

    def sell_out(self):
        self.provider.sold_out = lambda offer: True

    def set_quota(self, vcpus):
        self.provider.quota_vcpus = vcpus

    def list_late(self, by_s):
        self.provider.lag_s = by_s

    def fail_next_boot(self):
        self.provider.boot_fault_for = lambda order: "terminated"


@pytest.fixture(params=["test cloud", "simulated"])
def ec2(request, tmp_path):
    if request.param == "simulated":
        return Simulated()
    return OverHttp(request.getfixturevalue("cloud"), tmp_path)


def failure_of(call, *arguments):
    with pytest.raises(ProviderError) as raised:
        call(*arguments)
    return raised.value.failure


def test_a_machine_has_a_public_address_only_once_it_runs(ec2):
    (launched,) = ec2.provider.launch(ec2.prepare(ON_DEMAND, 1))
    assert (launched.state.value, launched.address) == ("pending", "")
    assert ec2.states_through(launched.instance_id, PENDING_S) == ("pending", "running")
    machine = ec2.listed(launched.instance_id)
    assert machine.address
    assert (machine.launch_id, machine.changed_at) == (launched.launch_id, None)


def test_a_stop_is_timed_and_a_start_brings_another_address(ec2):
    one = ec2.running()
    before, asked_at = ec2.listed(one), ec2.now()
    ec2.provider.stop([one])
    assert ec2.states_through(one, LEAVING_S) == ("stopping", "stopped")
    assert ec2.listed(one).changed_at == pytest.approx(asked_at, abs=SLACK_S)
    assert not ec2.listed(one).address
    ec2.provider.start([one])
    assert ec2.states_through(one, PENDING_S) == ("pending", "running")
    after = ec2.listed(one)
    assert after.address not in ("", before.address)
    assert (after.private_address, after.changed_at) == (before.private_address, None)


@pytest.mark.parametrize(
    ("market", "states"), [(ON_DEMAND, ("stopping", "stopped")), (SPOT, ("shutting-down", "terminated"))]
)
def test_a_power_off_from_inside_has_no_time(ec2, market, states):
    one = ec2.running(market)
    ec2.power_off(one)
    assert ec2.listed(one).changed_at is None
    assert ec2.states_through(one, LEAVING_S) == states
    assert (ec2.listed(one).changed_at, ec2.listed(one).reclaimed) == (None, False)


def test_a_reclaim_is_named_and_timed(ec2):
    one = ec2.running(SPOT)
    at = ec2.now()
    ec2.reclaim(one)
    assert ec2.states_through(one, LEAVING_S) == ("shutting-down", "terminated")
    assert ec2.listed(one).reclaimed
    assert ec2.listed(one).changed_at == pytest.approx(at, abs=SLACK_S)


def test_terminating_a_stopped_machine_replaces_the_time_of_its_stop(ec2):
    one = ec2.stopped()
    at = ec2.now()
    ec2.provider.terminate([one])
    assert ec2.listed(one).changed_at == pytest.approx(at, abs=SLACK_S)


def test_a_terminated_machine_leaves_the_listing_within_the_hour_and_a_stopped_one_never(ec2):
    stopped, ended = ec2.stopped(), ec2.running()
    ec2.provider.terminate([ended])
    ec2.advance(HOUR_S / 2)
    assert ec2.state(ended) == "terminated"
    ec2.advance(HOUR_S / 2)
    assert (ec2.listed(ended), ec2.state(stopped)) == (None, "stopped")


def test_a_machine_may_go_from_pending_to_terminated(ec2):
    ec2.fail_next_boot()
    (one,) = ec2.launch()
    assert ec2.states_through(one, PENDING_S) == ("pending", "terminated")
    assert not ec2.listed(one).reclaimed
    assert ec2.bill_usd(one) == pytest.approx(
        ec2.offer(ON_DEMAND).disk_hourly_usd * PENDING_S / HOUR_S, rel=0.02
    )


def test_a_stop_passes_over_spot_and_pending_machines(ec2):
    spot, (pending,) = ec2.running(SPOT), ec2.launch()
    ec2.provider.stop([spot, pending])
    ec2.advance(PENDING_S + LEAVING_S)
    assert (ec2.state(spot), ec2.state(pending)) == ("running", "running")


def test_only_a_stopped_machine_can_be_started(ec2):
    running, stopping, ending = ec2.running(), ec2.running(), ec2.running()
    ec2.provider.stop([stopping])
    ec2.provider.terminate([ending])
    ec2.provider.start([running, "i-0123456789abcdef0"])
    faults = [failure_of(ec2.provider.start, [each]).fault for each in (stopping, ending)]
    assert [ec2.state(each) for each in (running, stopping, ending)] == [
        "running",
        "stopping",
        "shutting-down",
    ]
    ec2.advance(LEAVING_S + 1)
    assert [*faults, failure_of(ec2.provider.start, [ending]).fault] == [Fault.THROTTLED] * 3


def test_a_token_is_spent_only_once_its_machines_are_terminated(ec2):
    parameters = ec2.prepare(ON_DEMAND, 1)
    (first,) = ec2.provider.launch(parameters)
    ec2.advance(PENDING_S + 1)
    ec2.sell_out()
    (again,) = ec2.provider.launch(parameters)
    assert (again.instance_id, again.state.value) == (first.instance_id, "running")
    ec2.provider.terminate([first.instance_id])
    ec2.advance(LEAVING_S + 1)
    assert failure_of(ec2.provider.launch, parameters).fault is Fault.SPENT_TOKEN


def test_a_machine_that_is_not_listed_yet_does_not_hear_of_its_end(ec2):
    ec2.list_late(2 * PENDING_S)
    (one,) = ec2.launch()
    assert ec2.listed(one) is None
    ec2.provider.terminate([one])
    ec2.advance(HOUR_S)
    assert ec2.state(one) == "running"


def test_a_shortage_refuses_launches_and_starts(ec2):
    one = ec2.stopped()
    ec2.sell_out()
    assert failure_of(ec2.launch).fault is failure_of(ec2.provider.start, [one]).fault is Fault.SOLD_OUT
    assert ec2.state(one) == "stopped"


def test_a_quota_grants_what_fits_and_does_not_count_stopped_or_spot_machines(ec2):
    stopped = ec2.stopped()
    ec2.running(SPOT)
    ec2.set_quota(2 * VCPUS + 1)
    assert len(ec2.launch(count=3)) == 2
    assert ec2.state(stopped) == "stopped"
    for failure in (failure_of(ec2.launch), failure_of(ec2.provider.start, [stopped])):
        assert (failure.fault, failure.quota_vcpus) == (Fault.QUOTA, 2 * VCPUS + 1)


@pytest.mark.parametrize("market", [ON_DEMAND, SPOT])
def test_a_machine_is_billed_while_it_runs_and_its_disk_until_it_is_terminated(ec2, market):
    offer, one = ec2.offer(market), ec2.running(market)
    ec2.advance(10 * HOUR_S)
    ec2.power_off(one)
    ec2.advance(90 * HOUR_S)
    disk_usd = 90 * offer.disk_hourly_usd if market == ON_DEMAND else 0.0
    assert ec2.bill_usd(one) == pytest.approx(10 * offer.total_hourly_usd + disk_usd, rel=0.005)


def test_each_start_is_billed_a_minute_at_least_and_pending_is_free(ec2):
    offer, began_at, one = ec2.offer(ON_DEMAND), ec2.now(), ec2.stopped()
    ec2.provider.start([one])
    ec2.advance(PENDING_S + 1)
    ec2.provider.terminate([one])
    disk_usd = offer.disk_hourly_usd * (ec2.now() - began_at) / HOUR_S
    assert ec2.bill_usd(one) == pytest.approx(2 * offer.hourly_usd / 60 + disk_usd, rel=0.05)


def test_a_price_above_max_price_ends_spot_machines_after_a_notice_and_launches_none(ec2):
    spot, steady = ec2.running(SPOT), ec2.running()
    instance_type = ec2.listed(spot).instance_type
    ec2.set_spot_price(instance_type, MAX_PRICE)
    assert ec2.states_through(spot, 600) == ("running", "running")

    ec2.set_spot_price(instance_type, MAX_PRICE + 0.01)
    assert ec2.states_through(spot, 60) == ("running", "running")
    assert ec2.states_through(spot, 60) == ("running", "shutting-down")
    assert ec2.listed(spot).reclaimed and ec2.state(steady) == "running"
    assert failure_of(ec2.launch, SPOT).fault is Fault.SOLD_OUT

    ec2.set_spot_price(instance_type, MAX_PRICE)
    assert ec2.state(ec2.running(SPOT)) == "running"
