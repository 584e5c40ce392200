"""The pool key `regions`."""

import pytest

from tidemill.config.loader import parse_config
from tidemill.model.errors import InputError

EAST, WEST, TOKYO = "us-east-1", "us-west-2", "ap-northeast-1"
BOTH = f"regions: [{EAST}, {WEST}]"


def pool_with(*lines, derived=None):
    text = "pools:\n  a:\n    provider: ec2\n" + "".join(f"    {line}\n" for line in lines)
    if derived:
        return parse_config(f"{text}  b: {{base: a, {derived}}}\n").pools["b"]
    return parse_config(text).pools["a"]


@pytest.mark.parametrize(
    "written",
    [
        [BOTH],
        ["regions: us-east-1, US-WEST-2,"],
        [f"regions: [{EAST}, {WEST}, {EAST}]"],
        ["regions:", f"  {EAST}:", f"  {WEST}: {{}}"],
    ],
)
def test_each_region_is_a_site(written):
    assert pool_with(*written).policy().region_sites == {EAST: f"ec2:{EAST}", WEST: f"ec2:{WEST}"}


def test_adding_a_region_leaves_the_machines_of_the_others_as_they_are():
    alone = pool_with(f"region: {EAST}", "image: ami-0a", "disk: 50")
    both = pool_with(f"regions: {{{WEST}: {{image: ami-0b}}, {EAST}: {{image: ami-0a}}}}", "disk: 50")
    assert both.by_region[EAST] == alone == pool_with(f"regions: [{EAST}]", "image: ami-0a", "disk: 50")
    assert both.policy().config_hash_at(alone.site.key) == alone.config_hash
    assert both.policy().config_hash_at(f"ec2:{WEST}") != alone.config_hash


def test_a_regions_own_settings_are_laid_over_the_pools():
    own = "{key_name: west, subnets: subnet-0b, launch_overrides: {EbsOptimized: true}}"
    shared = ["key_name: team", "launch_overrides: {CpuOptions: {ThreadsPerCore: 1}}"]
    parts = pool_with(f"regions: {{{EAST}: , {WEST}: {own}}}", *shared).by_region
    assert [(part.key_name, part.subnets) for part in parts.values()] == [
        ("team", ()),
        ("west", ("subnet-0b",)),
    ]
    assert list(parts[WEST].launch_overrides) == ["CpuOptions", "EbsOptimized"]


def test_zones_narrow_the_regions_by_name_or_by_id():
    pool = pool_with(f"regions: [{EAST}, {WEST}, {TOKYO}]", "zones: [us-west-2b, apne1-az4, usw2-az1]")
    assert {region: part.zones for region, part in pool.by_region.items()} == {
        WEST: ("us-west-2b", "usw2-az1"),
        TOKYO: ("apne1-az4",),
    }
    assert pool.site.key == f"ec2:{WEST}"


def test_a_derived_pool_inherits_the_regions_or_picks_one():
    base = f"regions: {{{EAST}: {{image: ami-0a}}, {WEST}: {{image: ami-0b}}}}"
    assert [part.image for part in pool_with(base, derived="disk: 50").by_region.values()] == [
        "ami-0a",
        "ami-0b",
    ]
    for derived, image in [(f"region: {WEST}", "ami-0b"), ("zone: us-west-2a, image: ami-0c", "ami-0c")]:
        pool = pool_with(base, derived=derived)
        assert (pool.policy().sites, pool.image) == ((f"ec2:{WEST}",), image)


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ([BOTH, f"region: {EAST}"], "Give one of the two"),
        (["regions: []"], "it is empty"),
        (["regions: [us-east-1a]"], "expected a region such as us-east-1"),
        ([BOTH, "zones: [eu-west-1a]"], "'eu-west-1a' is not in us-east-1 or us-west-2"),
        ([BOTH, "zones: [euw1-az1]"], "is not in us-east-1 or us-west-2"),
        ([BOTH, "image: ami-0123abcd"], r"line 5.*one region only.*us-west-2: \{image: .*by a pattern"),
        ([BOTH, "subnet: subnet-0123abcd"], r"one region only.*\{subnets: "),
        ([BOTH, "security_groups: sg-0123abcd"], "one region only"),
        ([BOTH, "launch_overrides: {LaunchTemplate: {LaunchTemplateId: lt-0123abcd}}"], "one region only"),
        ([f"regions: {{{EAST}: {{image: ami-0a}}, {WEST}: {{image: ami-0a}}}}"], "one region only"),
        ([BOTH, "efs: true"], "a file system is in one region.*Give this pool one region"),
        ([f"regions: {{{EAST}: {{max_nodes: 2}}, {WEST}: }}"], "max_nodes: unknown key"),
    ],
)
def test_mistakes_are_refused_with_the_cure(lines, words):
    with pytest.raises(InputError, match=words):
        pool_with(*lines)
