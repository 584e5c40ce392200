"""Both stand-ins for EC2 behave as EC2 does, as seen through a provider: states, times and the bill."""

import pytest

from tests.providers.rig import EC2_POOL, Rig

HOUR_S = 3600
PENDING_S, LEAVING_S = 10, 300
# The test cloud's clock also runs by itself, and EC2 states whole seconds.
SLACK_S = 30


class Ec2StandIn:
    """The test cloud, through the real EC2 provider."""

    def __init__(self, cloud, folder):
        cloud.sell_only("c6a.large")
        cloud.pending_s, cloud.stopping_s = 100, LEAVING_S
        self.cloud, self.rig = cloud, Rig(folder, EC2_POOL | {"market": "spot-first"})
        self.now, self.advance, self.power_off = cloud.now, cloud.advance, cloud.power_off
        self.bill_usd = cloud.bill_usd

    def reclaim(self, instance_id, notice_s):
        self.cloud.reclaim(instance_id, notice_s=notice_s)


@pytest.fixture
def ec2(cloud, tmp_path):
    return Ec2StandIn(cloud, tmp_path)


def test_bill(ec2):
    offer = ec2.rig.offer()
    (one,) = ec2.rig.launch()
    ec2.advance(100 + HOUR_S)
    ec2.power_off(one)
    ec2.advance(9 * HOUR_S)
    assert ec2.rig.provider.machines()[0].changed_at is None
    assert ec2.bill_usd(one) == pytest.approx(offer.total_hourly_usd + 9 * offer.disk_hourly_usd, rel=0.01)
