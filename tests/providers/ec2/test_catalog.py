import os
from pathlib import Path

import pytest

from tidemill.config.loader import parse_config
from tidemill.model.errors import InputError
from tidemill.model.resources import GIB
from tidemill.providers.ec2.catalog.offers import offline_offers
from tidemill.providers.ec2.catalog.price_files import built_in_prices, read_prices
from tidemill.providers.ec2.catalog.quotas import quota_group

HEADER = "instance_type,arch,cpus,memory_gib,gpus,gpu_model,on_demand_usd,spot_usd\n"


def offers_of(settings="", prices=None):
    text = f"pools: {{cloud: {{provider: ec2, region: us-east-1, {settings}}}}}\n"
    config = parse_config(text + (f"prices: {prices}\n" if prices else ""))
    return offline_offers(config, config.pools["cloud"])


def names(offers):
    return {offer.instance_type for offer in offers}


def test_the_default_is_every_current_ordinary_type():
    found = names(offers_of("arch: any"))
    assert {
        "c5.large",
        "c7g.large",
        "m6i.large",
        "g5.xlarge",
        "g5g.xlarge",
        "p4d.24xlarge",
        "i3.large",
    } <= found
    odd = {"t3.micro", "c4.large", "a1.large", "c5.metal", "m7i.metal-24xl", "inf2.xlarge", "g4ad.xlarge"}
    assert not found & odd
    assert names(offers_of(f"instance_types: [{', '.join(odd)}]")) == odd


def test_an_offer_has_usable_sizes_and_every_price():
    on_demand, spot = offers_of("instance_types: [g5.xlarge], disk: 73GiB")
    assert on_demand.capacity == (4000, int(16 * GIB * 0.925), 1000, 65 * GIB, "A10G", 24 * GIB)
    assert (on_demand.market, on_demand.hourly_usd, on_demand.quota_group) == ("on-demand", 1.006, "G and VT")
    assert on_demand.total_hourly_usd == pytest.approx(1.006 + 0.008 + 0.005)
    assert spot.market == "spot"
    assert spot.hourly_usd < on_demand.hourly_usd


def test_disks_and_addresses_follow_the_settings():
    disk = "disk: {size: 73GiB, iops: 4460}"
    offer, _ = offers_of(f"instance_types: [g5.xlarge], instance_store: true, public_ip: false, {disk}")
    assert offer.capacity.scratch_bytes == pytest.approx(250e9, rel=0.05)
    assert (offer.disk_hourly_usd, offer.address_hourly_usd) == (pytest.approx(0.018), 0)


def test_arch_and_max_price_narrow_each_market_apart():
    offers = offers_of("instance_types: ['c7*.xlarge'], arch: arm64, max_price: 0.1")
    assert {(offer.arch, offer.market) for offer in offers} == {("arm64", "spot")}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("instance_types: [c6a.large, c6a.lrage]", "'c6a.lrage' matches no type.*Did you mean 'c6a.large'"),
        ("instance_types: [c6a]", r"Did you mean 'c6a\.\*'"),
        ("instance_types: [c6a.large], arch: arm64", "Change arch"),
        ("instance_types: [c6a.large], max_price: 0.001", "c6a.large, spot.*Raise max_price"),
    ],
)
def test_a_pool_with_nothing_to_rent_says_why(settings, words):
    with pytest.raises(InputError, match=words):
        offers_of(settings)


def test_a_price_file_replaces_the_built_in_table(tmp_path):
    path = tmp_path / "prices.csv"
    path.write_text(HEADER + "t3.micro,x86_64,2,1,0,,0.5,\n")
    assert [(o.instance_type, o.market, o.hourly_usd) for o in offers_of(prices=path)] == [
        ("t3.micro", "on-demand", 0.5)
    ]


def test_a_spreadsheets_price_file_reads_like_a_clean_one(tmp_path):
    clean, saved = tmp_path / "clean.csv", tmp_path / "saved.csv"
    rows = "g5.xlarge,x86_64,4,16,1,a10g,1.25,0.5\nown,aarch64,1,0.5,0,,0.25,\n"
    clean.write_text(HEADER + rows)
    european = (HEADER.upper() + rows).replace(",", ";").replace(".25", ",25").replace("0.5", "0,5")
    saved.write_text("Prices\n\n" + european, encoding="utf-16", newline="\r\n")
    assert read_prices(saved) == read_prices(clean)
    assert [(kind.arch, kind.gpu_model) for kind in read_prices(clean)] == [("x86_64", "A10G"), ("arm64", "")]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("b,sparc,2,4,0,,1,", "arch"),
        ("b,x86_64,0,4,0,,1,", "above 0"),
        ("b,x86_64,2,4,0.5,T4,1,", "whole"),
        ("b,x86_64,2,4,0,,-1,", "on_demand_usd"),
        ("b,x86_64,1e300,4,0,,1,", "cpus"),
        ("a,x86_64,2,4,0,,2,", "twice"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(tmp_path, row, words):
    path = tmp_path / "prices.csv"
    path.write_text(f"{HEADER}a,x86_64,2,4,0,,1,\n{row}\n")
    with pytest.raises(InputError, match=rf"prices.csv\D+3\b.*{words}"):
        read_prices(path)


def test_quota_groups():
    expected = {
        "im4gn.large": "standard",
        "inf2.xlarge": "Inf",
        "gr6.4xlarge": "G and VT",
        "p5.48xlarge": "P",
    }
    assert {name: quota_group(name) for name in expected} == expected


def test_the_built_in_table_agrees_with_its_source():
    if not (data := os.environ.get("TIDEMILL_TEST_DATA")):
        pytest.skip("needs TIDEMILL_TEST_DATA")
    source = {kind.name: kind for kind in read_prices(Path(data) / "prices-us-east-1.csv")}
    for kind in built_in_prices():
        twin = source[kind.name]
        assert (kind.vcpus, kind.memory_bytes, kind.gpus) == (twin.vcpus, twin.memory_bytes, twin.gpus)
        assert kind.on_demand_usd == twin.on_demand_usd
