"""The test cloud answers as EC2 does, where moto alone would not."""

import json
import socket
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from botocore.exceptions import ClientError, ConnectionClosedError

from tests.support import eventually

UBUNTU = "/aws/service/canonical/ubuntu/server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id"
SPOT = {"InstanceMarketOptions": {"MarketType": "spot"}}


def tagged(key, value):
    return {"TagSpecifications": [{"ResourceType": "instance", "Tags": [{"Key": key, "Value": value}]}]}


def in_zone(letter):
    return {"Placement": {"AvailabilityZone": f"us-east-1{letter}"}}


def launch(ec2, least=1, most=None, **settings):
    request = {"ImageId": f"resolve:ssm:{UBUNTU}", "InstanceType": "c6a.large"} | settings
    reply = ec2.run_instances(MinCount=least, MaxCount=most or least, **request)
    return [instance["InstanceId"] for instance in reply["Instances"]]


def listed(ec2, **settings):
    return list(
        ec2.get_paginator("describe_instances").paginate(**settings).search("Reservations[].Instances[]")
    )


def refused(code):
    return pytest.raises(ClientError, match=rf"\({code}\)")


@pytest.fixture
def ec2(cloud):
    cloud.throttling = False
    cloud.pending_s = cloud.stopping_s = 10
    return cloud.client()


def test_a_token_launches_once_in_each_zone(cloud, ec2):
    first = launch(ec2, ClientToken="t", **in_zone("a"))
    assert launch(ec2, ClientToken="t", **in_zone("a")) == first
    assert launch(ec2, ClientToken="t", **in_zone("b")) != first
    with refused("IdempotentParameterMismatch"):
        launch(ec2, 2, ClientToken="t", **in_zone("a"))
    ec2.terminate_instances(InstanceIds=first)
    cloud.advance(10)
    with refused("IdempotentInstanceTerminated"):
        launch(ec2, ClientToken="t", **in_zone("a"))
    assert len(cloud.launched()) == 2


def test_states_and_addresses_over_a_life(cloud, ec2):
    ids = launch(ec2)
    assert "PublicIpAddress" not in listed(ec2)[0]
    cloud.advance(10)
    (before,) = listed(ec2)
    assert before["PublicIpAddress"].startswith("127.") and before["PrivateIpAddress"].startswith("127.")
    ec2.stop_instances(InstanceIds=ids)
    with refused("IncorrectInstanceState"):
        ec2.start_instances(InstanceIds=ids)
    cloud.advance(10)
    assert listed(ec2)[0]["StateReason"]["Code"] == "Client.UserInitiatedShutdown"
    ec2.start_instances(InstanceIds=ids)
    cloud.advance(10)
    (after,) = listed(ec2)
    assert (
        after["PublicIpAddress"] != before["PublicIpAddress"] and after["LaunchTime"] > before["LaunchTime"]
    )
    assert after["PrivateIpAddress"] == before["PrivateIpAddress"]
    ec2.terminate_instances(InstanceIds=ids)
    cloud.advance(10)
    with refused("IncorrectInstanceState"):
        ec2.start_instances(InstanceIds=ids)
    states = "pending running stopping stopped pending running shutting-down terminated"
    assert cloud.instance(ids[0]).history == states.split()
    cloud.advance(3600)
    assert listed(ec2) == cloud.leftovers() == []


def test_spot_cannot_stop_and_says_when_it_was_reclaimed(cloud, ec2):
    ids = launch(ec2, **SPOT)
    with refused("UnsupportedOperation"):
        ec2.stop_instances(InstanceIds=ids)
    cloud.reclaim(ids[0])
    assert listed(ec2)[0]["StateReason"]["Code"] == "Server.SpotInstanceTermination"


def test_stock_and_quota_cut_a_launch_short(cloud, ec2):
    cloud.sell_out("c6a.*", market="spot", left=2)
    assert len(launch(ec2, 1, 5, **SPOT)) == 2
    with refused("InsufficientInstanceCapacity") as error:
        launch(ec2, **SPOT)
    assert error.value.response["ResponseMetadata"]["HTTPStatusCode"] == 500
    cloud.set_quota(7)
    assert len(launch(ec2, 1, 5)) == 3
    with refused("VcpuLimitExceeded"):
        launch(ec2)
    quota = cloud.client("service-quotas").get_service_quota(ServiceCode="ec2", QuotaCode="L-1216C47A")
    assert (quota["Quota"]["Value"], cloud.peak_live) == (7, 5)


def test_bad_launches_are_refused_even_in_a_dry_run(cloud, ec2):
    cases = [
        ("InvalidParameterValue", {"InstanceType": "c7g.large"}),
        ("InvalidParameterValue", {"InstanceType": "c6a.huge"}),
        ("InvalidParameterValue", {"UserData": "x" * 16385}),
        ("InvalidParameterValue", {"ClientToken": "x" * 65}),
        ("InvalidParameterValue", {"IamInstanceProfile": {"Name": "none"}}),
        ("InvalidParameterValue", tagged("aws:x", "")),
        ("InvalidParameterValue", tagged("x", "x" * 257)),
        ("InvalidParameterCombination", SPOT | {"InstanceInitiatedShutdownBehavior": "stop"}),
        ("InvalidAMIID.NotFound", {"ImageId": "ami-00000000"}),
        ("InvalidKeyPair.NotFound", {"KeyName": "none"}),
        ("InvalidSubnetID.NotFound", {"SubnetId": "subnet-0"}),
        ("InvalidGroup.NotFound", {"SecurityGroupIds": ["sg-0"]}),
        (
            "InvalidBlockDeviceMapping",
            {"BlockDeviceMappings": [{"DeviceName": "/dev/sda1", "Ebs": {"VolumeSize": 4}}]},
        ),
        ("Unsupported", in_zone("e")),
        ("DryRunOperation", {}),
    ]
    for code, settings in cases:
        with refused(code):
            launch(ec2, DryRun=True, **settings)
    assert cloud.launched() == []


def test_new_instances_show_late_and_only_in_their_region(cloud, ec2):
    cloud.visibility_delay_s = 30
    ids = launch(ec2)
    assert listed(ec2) == []
    with refused("InvalidInstanceID.NotFound"):
        ec2.terminate_instances(InstanceIds=ids)
    cloud.advance(30)
    assert (len(listed(ec2)), listed(cloud.client(region="eu-west-1"))) == (1, [])


def test_a_thousand_instances_are_paged_and_filtered(cloud, ec2):
    ids = launch(ec2, 1000, **tagged("home", "ab"))
    launch(ec2, **tagged("home", "b"))
    cloud.page_size, cloud.empty_first_page = 400, True
    found = listed(ec2, Filters=[{"Name": "tag:home", "Values": ["a*"]}])
    assert sorted(instance["InstanceId"] for instance in found) == sorted(ids)
    assert len(cloud.calls_to("DescribeInstances")) == 4
    with refused("FilterLimitExceeded"):
        listed(ec2, Filters=[{"Name": "instance-id", "Values": ids[:201]}])


def test_launches_are_throttled(cloud, ec2):
    cloud.throttling, cloud.now = True, lambda: 1e9
    for _ in range(5):
        launch(ec2)
    with refused("RequestLimitExceeded"):
        launch(ec2)
    cloud.now = lambda: 1e9 + 0.5
    assert launch(ec2)


def test_refusals_have_no_effect_and_lost_replies_do(cloud, ec2):
    cloud.fail("Run*", "UnauthorizedOperation")
    cloud.lose_reply("RunInstances")
    with refused("UnauthorizedOperation"):
        launch(ec2)
    with pytest.raises(ConnectionClosedError):
        launch(ec2)
    cloud.outage = True
    with pytest.raises(ConnectionClosedError):
        launch(ec2)
    cloud.outage, cloud.expired_keys = False, {"observer"}
    with refused("RequestExpired"):
        launch(ec2)
    with refused("ExpiredToken"):
        cloud.client("sts").get_caller_identity()
    assert len(cloud.launched()) == 1


def test_a_held_call_stays_in_flight(cloud, ec2):
    held = cloud.hold("RunInstances")
    with ThreadPoolExecutor() as pool:
        launching = pool.submit(launch, ec2)
        eventually(lambda: held.hits)
        assert listed(ec2) == []
        held.clear()
        assert len(launching.result()) == 1


def test_groups_in_use_cannot_be_deleted(cloud, ec2):
    group = ec2.create_security_group(GroupName="g", Description="g")["GroupId"]
    ec2.create_placement_group(GroupName="p", Strategy="spread")
    ids = launch(ec2, 1, 9, SecurityGroupIds=[group], Placement={"GroupName": "p"})
    assert len(ids) == 7
    ec2.terminate_instances(InstanceIds=ids)
    with refused("DependencyViolation"):
        ec2.delete_security_group(GroupId=group)
    with refused("InvalidPlacementGroup.InUse"):
        ec2.delete_placement_group(GroupName="p")
    cloud.advance(10)
    assert cloud.leftovers() == ["placement group p", "security group g"]
    ec2.delete_security_group(GroupId=group)
    ec2.delete_placement_group(GroupName="p")
    assert cloud.leftovers() == []


def test_images_types_and_prices(cloud, ec2):
    cloud.sell_only("g5.xlarge")
    image_id = cloud.client("ssm").get_parameter(Name=UBUNTU)["Parameter"]["Value"]
    assert "noble" in ec2.describe_images(ImageIds=[image_id])["Images"][0]["Name"]
    (spec,) = ec2.describe_instance_types()["InstanceTypes"]
    assert spec["GpuInfo"]["Gpus"][0]["Name"] == "A10G"
    item = json.loads(cloud.client("pricing").get_products(ServiceCode="AmazonEC2")["PriceList"][0])
    assert item["product"]["attributes"]["instanceType"] == "g5.xlarge"
    spot = ec2.describe_spot_price_history(ProductDescriptions=["Linux/UNIX"])["SpotPriceHistory"]
    zones = ec2.describe_instance_type_offerings(LocationType="availability-zone")["InstanceTypeOfferings"]
    assert [row["AvailabilityZone"] for row in spot] == [row["Location"] for row in zones]
    assert 0 < float(spot[0]["SpotPrice"]) < cloud.market.price("g5.xlarge")


def test_other_services_come_from_moto(cloud, ec2):
    assert cloud.client("sts").get_caller_identity()["Account"] == cloud.account.id
    cloud.client("iam").create_instance_profile(InstanceProfileName="worker")
    ec2.create_key_pair(KeyName="key")
    launch(ec2, IamInstanceProfile={"Name": "worker"}, KeyName="key")
    assert cloud.instances()[0].public_key.startswith("ssh-")
    cloud.client("efs").create_file_system(CreationToken="t")
    assert (cloud.calls[-1].service, cloud.calls[-1].action) == ("efs", "CreateFileSystem")


def test_the_address_look_up_follows_the_test(cloud):
    cloud.my_address = "198.51.100.4"
    with urllib.request.urlopen(cloud.env["TIDEMILL_ADDRESS_URL"]) as reply:
        assert reply.read() == b"198.51.100.4\n"


def test_a_request_whose_sender_dies_before_its_body_has_no_effect(cloud):
    head = (
        "POST / HTTP/1.1\r\nContent-Length: 40\r\nContent-Type: application/x-www-form-urlencoded\r\n"
        "Authorization: AWS4-HMAC-SHA256 Credential=testing/20260101/us-east-1/ec2/aws4_request\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", cloud.port)) as connection:
        connection.sendall(head.encode())
        connection.shutdown(socket.SHUT_WR)
        assert connection.recv(1000) == b""
