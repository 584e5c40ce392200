import os

import pytest

from tidemill.model.errors import TidemillError
from tidemill.model.resources import GIB


def test_offers_are_per_zone_and_market_at_live_prices(cloud, rig):
    offers = rig(instance_types=None, arch="any").offers()
    assert {o.instance_type for o in offers} == {
        "c6a.large",
        "c7g.large",
        "c6id.large",
        "g5.xlarge",
        "h1.2xlarge",
    }
    subnets = cloud.account.default_subnets("us-east-1")
    for offer in offers:
        name, zone = offer.instance_type, offer.zone
        assert zone in cloud.market.zones("us-east-1", name)
        assert offer.subnet == subnets[zone].id
        price = cloud.market.spot_price(name, zone) if offer.market == "spot" else cloud.market.price(name)
        assert offer.hourly_usd == pytest.approx(price)
    assert sum(o.instance_type == "c6a.large" for o in offers) == 2 * len(
        cloud.market.zones("us-east-1", "c6a.large")
    )


def test_lists_are_paged_and_then_cached_on_disk(cloud, rig):
    expected = rig(home_id="other", instance_types=None).offers()
    cloud.page_size, cloud.empty_first_page = 5, True
    paged = rig(instance_types=None)
    assert set(paged.offers()) == set(expected)
    paged.restart()
    cloud.calls.clear()
    assert set(paged.offers()) == set(expected)
    assert {call.action for call in cloud.calls} == {"DescribeSubnets", "GetParameter", "DescribeImages"}


def test_old_prices_beat_the_built_in_table_which_beats_nothing(cloud, rig):
    cloud.market.prices["c6a.large"] = 0.5
    known = rig()
    known.offers()
    for path in (known.owner.directory / "ec2/cache").iterdir():
        os.utime(path, (0, 0))
    cloud.fail("GetProducts", "AccessDeniedException", times=None)
    cloud.fail("DescribeSpotPriceHistory", "UnauthorizedOperation", times=None)
    known.restart()
    assert known.offer().hourly_usd == 0.5
    fresh = rig(home_id="other")
    assert fresh.offer().hourly_usd == 0.0765
    assert 0 < fresh.offer("spot").hourly_usd < 0.0765


def test_a_spot_first_pool_knows_its_on_demand_quotas_if_it_may_read_them(cloud, rig):
    def quotas(**settings):
        offers = rig(instance_types=["c6a.large", "g5.xlarge"], market="spot-first", **settings).offers()
        return {x.instance_type: x.quota_vcpus for x in offers if x.market == "on-demand"}

    cloud.set_quota(16)
    cloud.set_quota(4, "g")
    assert quotas() == {"c6a.large": 16, "g5.xlarge": 4}
    cloud.fail("GetServiceQuota", "AccessDeniedException", times=None)
    assert quotas(home_id="other") == {"c6a.large": None, "g5.xlarge": None}


def test_an_on_demand_pool_asks_for_no_spot_prices(cloud, rig):
    assert {offer.market for offer in rig(market="on-demand").offers()} == {"on-demand"}
    assert not cloud.calls_to("DescribeSpotPriceHistory")


def test_a_damaged_cache_is_fetched_again(rig):
    one = rig()
    expected = one.offers()
    for path in (one.owner.directory / "ec2/cache").iterdir():
        path.write_text("{")
    one.restart()
    assert one.offers() == expected


def test_a_price_file_is_used_instead_of_the_lists(cloud, rig, tmp_path):
    path = tmp_path / "prices.csv"
    path.write_text(
        "instance_type,cpus,memory_gib,on_demand_usd,spot_usd\nc6a.large,2,4,3,1\nunsold,2,4,1,1\n"
    )
    offers = rig(instance_types=None, top_level={"prices": str(path)}).offers()
    assert {(o.instance_type, o.market, o.hourly_usd) for o in offers} == {
        ("c6a.large", "on-demand", 3),
        ("c6a.large", "spot", 1),
    }
    assert not cloud.calls_to("GetProducts", "DescribeSpotPriceHistory", "DescribeInstanceTypes")


def test_only_types_that_the_image_can_run_are_offered(cloud, rig):
    image = cloud.add_image("mine", architecture="arm64", root_gib=30)
    offers = rig(instance_types=None, image=image.id_in("us-east-1")).offers()
    assert {(o.instance_type, o.capacity.scratch_bytes) for o in offers} == {("c7g.large", 70 * GIB)}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"image": "ami-0123456789abcdef0"}, "no image 'ami-0123456789abcdef0' in us-east-1"),
        ({"image": "al2023-*-arm64"}, "x86_64, but there is no such image"),
        ({"zones": ["us-east-1q"]}, "no subnet to use in us-east-1q"),
        ({"zones": ["us-east-1e"]}, "none of its instance types is sold in us-east-1e"),
        ({"subnets": ["subnet-0123456789abcdef0"]}, "Check the pool's subnets"),
        ({"instance_types": ["z9.*"]}, "matches no type in us-east-1"),
        ({"max_price": 0.0001}, "Raise max_price"),
        ({"profile": "nobody"}, "profile .nobody. could not be found"),
    ],
)
def test_a_pool_with_nothing_to_rent_says_why(rig, settings, words):
    with pytest.raises(TidemillError, match=words):
        rig(**settings).offers()
