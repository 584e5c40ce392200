import email
import gzip
import random

import pytest

from tidemill.providers.base import ProviderError


def launched(cloud, rig, **fields):
    (instance_id,) = rig.launch(**fields)
    return cloud.instance(instance_id)


def new_subnets(cloud, *zones):
    ec2 = cloud.client()
    vpc = ec2.create_vpc(CidrBlock="10.9.0.0/16")["Vpc"]["VpcId"]
    made = [
        ec2.create_subnet(VpcId=vpc, CidrBlock=f"10.9.{n}.0/24", AvailabilityZone=zone)["Subnet"]["SubnetId"]
        for n, zone in enumerate(zones)
    ]
    return vpc, made


def test_a_plain_launch_is_tagged_closed_and_ends_itself(cloud, rig):
    one = rig(tags={"team": "vision"})
    instance = launched(cloud, one)
    (root,) = instance.volumes
    assert instance.tags == root.tags == instance.interface_tags
    assert instance.tags.pop("tidemill:launch")
    assert instance.tags == {
        "Name": "tidemill-pool",
        "team": "vision",
        "tidemill:home": "home1",
        "tidemill:owner": "ada",
        "tidemill:pool": "pool",
        "tidemill:config": one.pool.config_hash,
    }
    assert root.settings == {
        "VolumeSize": 100,
        "VolumeType": "gp3",
        "Encrypted": True,
        "DeleteOnTermination": True,
    }
    assert instance.request["MetadataOptions"]["HttpTokens"] == "required"
    assert (instance.shutdown_behavior, instance.market) == ("stop", "on-demand")
    assert instance.public_key.startswith("ssh-ed25519 ")
    assert one.provider.access(one.pool, instance.id).ssh_key.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("settings", "sent"), [({}, None), ({"max_price": 10}, "10"), ({"max_price": 0.25}, "0.25")]
)
def test_spot_machines_terminate_and_bid_only_a_stated_price(cloud, rig, settings, sent):
    instance = launched(cloud, rig(**settings), market="spot")
    assert (instance.shutdown_behavior, instance.market) == ("terminate", "spot")
    assert instance.request["InstanceMarketOptions"]["SpotOptions"].get("MaxPrice") == sent


@pytest.mark.parametrize("has_parameters", [True, False])
def test_each_type_gets_the_newest_image_that_suits_it(cloud, rig, has_parameters):
    if not has_parameters:
        cloud.fail("GetParameter", "ParameterNotFound", times=None)
    one = rig(instance_types=None, arch="any", disk="20GiB")
    found = {
        name: launched(cloud, one, instance_type=name) for name in ("c6a.large", "c7g.large", "g5.xlarge")
    }
    assert {name: (i.image.name[-30:], i.volumes[0].settings["VolumeSize"]) for name, i in found.items()} == {
        "c6a.large": ("le-24.04-amd64-server-20260601", 20),
        "c7g.large": ("le-24.04-arm64-server-20260601", 20),
        "g5.xlarge": ("PU AMI (Ubuntu 24.04) 20260601", 75),
    }


def test_a_name_never_finds_a_strangers_image_unless_asked(cloud, rig):
    mine = cloud.add_image("lab-1", root_device="/dev/xvda")
    strangers = cloud.add_image("lab-2", owner="999999999999", created="2026-09-01T00:00:00.000Z")
    instance = launched(cloud, rig(image="lab-*"))
    assert (instance.image, [volume.device for volume in instance.volumes]) == (mine, ["/dev/xvda"])
    assert launched(cloud, rig(image="lab-*", image_owner="999999999999")).image == strangers


def test_the_settings_reach_the_machine(cloud, rig):
    vpc, subnets = new_subnets(cloud, "us-east-1a", "us-east-1b", "us-east-1b")
    ec2 = cloud.client()
    group = ec2.create_security_group(GroupName="mine", Description="mine", VpcId=vpc)["GroupId"]
    ec2.create_key_pair(KeyName="laptop", KeyType="ed25519")
    cloud.client("iam").create_instance_profile(InstanceProfileName="worker")
    one = rig(
        subnets=subnets,
        zones=["us-east-1b"],
        security_groups=[group],
        public_ip=False,
        key_name="laptop",
        iam_profile="worker",
        monitoring=True,
        disk={"size": "200GiB", "iops": 4000, "throughput": 250},
    )
    assert {offer.subnet for offer in one.offers()} == set(subnets[1:])
    instance = launched(cloud, one, subnet=subnets[2])
    assert (instance.subnet.id, instance.public_ip) == (subnets[2], None)
    assert sorted(instance.groups.values()) == ["mine", "tidemill-home1-pool"]
    assert instance.request["KeyName"] == "laptop"
    assert instance.request["IamInstanceProfile"]["Name"] == "worker"
    assert instance.request["Monitoring"] == {"Enabled": True}
    assert {"VolumeSize": 200, "Iops": 4000, "Throughput": 250}.items() <= instance.volumes[
        0
    ].settings.items()
    assert [machine.address for machine in one.provider.machines()] == [instance.private_ip]
    assert not cloud.calls_to("ImportKeyPair")


def test_a_placement_group_is_made_and_keeps_to_one_zone(cloud, rig):
    first = launched(cloud, rig(placement_group="tight", zones=["us-east-1c"]))
    later = rig(placement_group="tight", instance_types=["c6a.large", "t3.micro"])
    assert {(o.instance_type, o.zone) for o in later.offers()} == {("c6a.large", "us-east-1c")}
    assert launched(cloud, later).placement_group == first.placement_group == "tight"


def test_stores_that_are_not_nvme_are_asked_for(cloud, rig):
    one = rig(instance_types=["h1.2xlarge", "c6id.large"], instance_store=True)
    mappings = launched(cloud, one, instance_type="h1.2xlarge").request["BlockDeviceMappings"]
    assert mappings[1] == {"DeviceName": "/dev/sdb", "VirtualName": "ephemeral0"}
    assert len(launched(cloud, one, instance_type="c6id.large").request["BlockDeviceMappings"]) == 1


def test_a_file_system_is_made_once_and_outlives_clean_up(cloud, rig):
    one, efs = rig(efs=True), cloud.client("efs")
    ids = one.launch(zone="us-east-1a")
    one.restart()
    ids += one.launch(zone="us-east-1a") + one.launch(zone="us-east-1b")
    (file_system,) = efs.describe_file_systems()["FileSystems"]
    targets = efs.describe_mount_targets(FileSystemId=file_system["FileSystemId"])["MountTargets"]
    assert sorted(target["AvailabilityZoneName"] for target in targets) == ["us-east-1a", "us-east-1b"]
    (group,) = efs.describe_mount_target_security_groups(MountTargetId=targets[0]["MountTargetId"])[
        "SecurityGroups"
    ]
    guest = launched(cloud, rig(home_id="guest", efs=file_system["FileSystemId"]), zone="us-east-1a")
    assert group in guest.groups
    assert group in cloud.instance(ids[0]).groups
    one.provider.terminate(ids)
    assert one.provider.clean_up() == []
    assert efs.describe_file_systems()["FileSystems"][0]["NumberOfMountTargets"] == 2


def test_an_unknown_file_system_rents_nothing(cloud, rig):
    with pytest.raises(ProviderError, match="Check the pool's efs"):
        rig(efs="fs-0123456789abcdef0").launch()
    assert not cloud.launched()


def test_overrides_are_merged_deeply(cloud, rig):
    group = cloud.client().create_security_group(GroupName="mine", Description="mine")["GroupId"]
    overrides = {
        "CpuOptions": {"ThreadsPerCore": 1},
        "MetadataOptions": {"HttpPutResponseHopLimit": 3},
        "SecurityGroupIds": [group],
        "BlockDeviceMappings": [
            {"DeviceName": "/dev/sda1", "Ebs": {"VolumeSize": 300}},
            {"DeviceName": "/dev/sdf", "Ebs": {"VolumeSize": 5}},
        ],
        "TagSpecifications": [{"ResourceType": "volume", "Tags": [{"Key": "backup", "Value": "daily"}]}],
    }
    instance = launched(cloud, rig(launch_overrides=overrides))
    assert instance.request["CpuOptions"] == {"ThreadsPerCore": 1}
    assert {"HttpTokens": "required", "HttpPutResponseHopLimit": 3}.items() <= instance.request[
        "MetadataOptions"
    ].items()
    assert sorted(instance.groups.values()) == ["mine", "tidemill-home1-pool"]
    assert [(v.settings["VolumeSize"], v.settings["Encrypted"]) for v in instance.volumes] == [
        (300, True),
        (5, True),
    ]
    assert instance.volumes[0].tags == instance.tags | {"backup": "daily"}


def test_overrides_cannot_switch_off_ownership_or_the_lease(cloud, rig):
    one = rig()
    one.change_pool(
        launch_overrides={
            "ClientToken": "same",
            "MinCount": 9,
            "MaxCount": 9,
            "UserData": "",
            "InstanceType": "g5.xlarge",
            "DisableApiTermination": True,
            "InstanceInitiatedShutdownBehavior": "stop",
            "MetadataOptions": {"HttpEndpoint": "disabled"},
            "InstanceMarketOptions": {"SpotOptions": {"SpotInstanceType": "persistent"}},
            "TagSpecifications": [
                {"ResourceType": "instance", "Tags": [{"Key": "tidemill:home", "Value": "x"}]}
            ],
        }
    )
    instance = launched(cloud, one, market="spot")
    assert (instance.type, instance.shutdown_behavior) == ("c6a.large", "terminate")
    assert instance.tags["tidemill:home"] == "home1"
    assert instance.request["ClientToken"].startswith("token-")
    assert instance.request["MetadataOptions"]["HttpEndpoint"] == "enabled"
    assert "DisableApiTermination" not in instance.request
    assert b"poweroff" in gzip.decompress(instance.user_data)


@pytest.mark.parametrize(
    "overrides", [{"CpuOption": {}}, {"MetadataOptions": "off"}, {"BlockDeviceMappings": {"Ebs": 1}}]
)
def test_malformed_overrides_are_a_mistake_in_the_config(rig, overrides):
    with pytest.raises(ProviderError, match="launch_overrides") as raised:
        rig(launch_overrides=overrides).launch()
    assert raised.value.failure.fault == "invalid"


@pytest.mark.parametrize(
    ("given", "content_type", "text"),
    [
        ("echo é\r\n", "text/x-shellscript", "#!/bin/bash\necho é\n"),
        ("#cloud-config\npackages: [git]\n", "text/plain", "#cloud-config\npackages: [git]\n"),
        (
            "Content-Type: multipart/mixed; boundary=b\n\n"
            "--b\nContent-Type: text/cloud-config\n\n{}\n--b--\n",
            "text/cloud-config",
            "{}",
        ),
    ],
)
def test_the_users_user_data_follows_ours(cloud, rig, given, content_type, text):
    instance = launched(cloud, rig(user_data=given, setup="echo only-over-ssh"))
    unpacked = gzip.decompress(instance.user_data)
    ours, theirs = [part for part in email.message_from_bytes(unpacked).walk() if not part.is_multipart()]
    assert ours.get_content_type() == "text/cloud-boothook"
    assert (theirs.get_content_type(), theirs.get_payload(decode=True).decode()) == (content_type, text)
    assert b"only-over-ssh" not in unpacked
    assert b"PRIVATE KEY" not in unpacked


def test_user_data_that_does_not_fit_is_refused(rig):
    one = rig()
    one.change_pool(user_data="echo " + random.Random(0).randbytes(14000).hex())
    with pytest.raises(ProviderError, match=r"bytes too long.*into setup"):
        one.prepare()


def test_a_hundred_machines_take_few_calls(cloud, rig):
    one = rig()
    one.provider.terminate(one.launch())
    cloud.calls.clear()
    cloud.visibility_delay_s = 10
    ids = one.launch(100)
    assert not set(ids) & set(one.states(ids))
    cloud.advance(10)
    assert [one.states(ids)[ids[-1]]] == ["running"]
    one.provider.terminate(ids)
    assert [call.action for call in cloud.calls] == [
        "RunInstances",
        *["DescribeInstances"] * 2,
        "TerminateInstances",
    ]


def test_another_accounts_credentials_never_make_machines_look_gone(cloud, rig):
    one = rig()
    instance = launched(cloud, one)
    (pin,) = one.owner.directory.glob("ec2/account-*")
    assert pin.read_text() == cloud.client("sts").get_caller_identity()["Account"]
    pin.write_text("999999999999")
    for call in (one.provider.machines, one.provider.clean_up, one.launch):
        with pytest.raises(ProviderError, match="machines are in 999999999999"):
            call()
    assert cloud.launched() == [instance]


def test_the_account_is_asked_for_again_after_an_outage(cloud, rig, monkeypatch):
    one = rig()
    launched(cloud, one)
    (pin,) = one.owner.directory.glob("ec2/account-*")
    pin.write_text("999999999999")
    one.provider.aws.read_credentials_again()
    cloud.fail("GetCallerIdentity", "InternalError", status=500)
    assert one.provider.machines()
    monkeypatch.setattr("tidemill.providers.ec2.aws.account_pin.ASK_AGAIN_S", 0)
    with pytest.raises(ProviderError, match="machines are in 999999999999"):
        one.provider.machines()
