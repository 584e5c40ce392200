"""Who may reach the nodes, and what is left when they are gone."""

import ipaddress
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tidemill.providers.base import ProviderError
from tidemill.providers.ec2.aws.session import enabled_regions


def rules(cloud, name="tidemill-home1-pool"):
    groups = cloud.client().describe_security_groups()["SecurityGroups"]
    names = {group["GroupId"]: group["GroupName"] for group in groups}
    (group,) = [group for group in groups if group["GroupName"] == name]
    return {
        (
            rule.get("FromPort", "all"),
            names.get(source.get("GroupId")) or source.get("CidrIp") or source["CidrIpv6"],
        )
        for rule in group["IpPermissions"]
        for source in rule["IpRanges"] + rule["Ipv6Ranges"] + rule["UserIdGroupPairs"]
    }


def ssh_sources(cloud):
    return {source for port, source in rules(cloud) if port == 22}


def test_nodes_admit_the_controller_and_each_other_only(cloud, rig):
    one = rig()
    one.launch()
    assert rules(cloud) == {(22, "203.0.113.7/32"), ("all", "tidemill-home1-pool")}
    one.change_pool(name="gpu", ssh_cidrs=("198.51.100.0/24", "2001:db8::/32"))
    one.launch()
    both = {("all", "tidemill-home1-pool"), ("all", "tidemill-home1-gpu")}
    assert rules(cloud) == {(22, "203.0.113.7/32"), *both}
    assert rules(cloud, "tidemill-home1-gpu") == {(22, "198.51.100.0/24"), (22, "2001:db8::/32"), *both}


def test_a_new_address_replaces_the_former(cloud, rig):
    one = rig()
    one.launch()
    one.restart()
    cloud.my_address = "203.0.113.99"
    one.provider.refresh_access([one.pool])
    assert ssh_sources(cloud) == {"203.0.113.99/32"}
    one.provider.refresh_access([replace(one.pool, ssh_cidrs=("198.51.100.0/24",))])
    assert ssh_sources(cloud) == {"198.51.100.0/24"}


def test_refreshing_makes_nothing(cloud, rig):
    one = rig()
    cloud.my_address = None
    one.provider.refresh_access([one.pool])
    assert cloud.leftovers() == []


@pytest.mark.parametrize("answer", [None, "<html>Sign in to the hotel's network</html>", "0.0.0.0/0"])
def test_a_failed_look_up_opens_nothing(cloud, rig, answer):
    cloud.my_address = answer
    with pytest.raises(ProviderError, match="Set ssh_cidrs"):
        rig().launch()
    assert cloud.leftovers() == []


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ("172.31.4.4", {"172.31.4.4/32"}),
        ("192.168.1.5", {"192.168.1.5/32", "172.31.0.0/16"}),
        (None, {"172.31.0.0/16"}),
    ],
)
def test_private_nodes_admit_the_local_route_or_the_vpc(cloud, rig, monkeypatch, own, expected):
    monkeypatch.setattr(
        "tidemill.providers.ec2.resources.network._source_address",
        lambda _: own and ipaddress.ip_address(own),
    )
    cloud.my_address = None
    rig(public_ip=False).launch()
    assert ssh_sources(cloud) == expected


def test_threads_that_prepare_together_share_the_groundwork(cloud, rig):
    one = rig()
    with ThreadPoolExecutor(6) as threads:
        assert len({instance_id for (instance_id,) in threads.map(lambda _: one.launch(), range(6))}) == 6
    assert len(cloud.calls_to("CreateSecurityGroup", "ImportKeyPair", "GetParameter")) == 3


def test_clean_up_removes_its_own_and_waits_for_dependencies(cloud, rig):
    other = rig(home_id="other")
    other.launch()
    cloud.client().create_placement_group(GroupName="mine", Strategy="cluster")
    before = cloud.leftovers()
    one = rig(placement_group="tight")
    ids = one.launch()
    one.change_pool(name="second", placement_group="mine")
    ids += one.launch()
    assert sorted(one.provider.clean_up()) == sorted(f"instance {instance_id}" for instance_id in ids)
    one.provider.terminate(ids)
    cloud.fail("DeleteSecurityGroup", "DependencyViolation", times=2)
    one.restart()
    assert one.provider.clean_up() == []
    assert cloud.leftovers() == before


def test_clean_up_passes_over_a_group_that_another_has_just_deleted(cloud, rig):
    one = rig()
    one.prepare()
    one.change_pool(name="second")
    one.prepare()
    cloud.fail("RevokeSecurityGroupIngress", "InvalidGroup.NotFound")
    assert one.provider.clean_up() == []
    assert cloud.calls_to("RevokeSecurityGroupIngress")


def test_clean_up_gives_up_and_names_what_is_left(cloud, rig, monkeypatch):
    monkeypatch.setattr("tidemill.providers.ec2.resources.cleanup.MAX_WAIT_S", 0.1)
    one = rig()
    one.prepare()
    cloud.fail("DeleteSecurityGroup", "DependencyViolation", "It is in use", times=None)
    (left,) = one.provider.clean_up()
    assert left.startswith("security group sg-")
    assert cloud.leftovers() == ["security group tidemill-home1-pool"]


def test_enabled_regions(rig):
    assert {"us-east-1", "eu-west-1"} <= set(enabled_regions(replace(rig().pool.site, region=None)))
