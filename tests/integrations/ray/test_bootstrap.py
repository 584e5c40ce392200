import json
from pathlib import Path

import pytest
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
from ray.autoscaler.node_launch_exception import NodeLaunchException

from tidemill.integrations.ray import NodeProvider
from tidemill.model.errors import InputError


def node_config(config, name="worker"):
    return config["available_node_types"][name]["node_config"]


def test_the_example_gets_a_key_a_closed_group_a_role_and_images(ray_cloud, ray_up, example):
    example["provider"]["availability_zone"] = "us-east-1c, us-east-1a"
    web = {"IpProtocol": "tcp", "FromPort": 443, "ToPort": 443, "IpRanges": [{"CidrIp": "198.51.100.0/24"}]}
    example["provider"]["security_group"] = {"IpPermissions": [web]}
    config = ray_up()
    worker, subnets = node_config(config), ray_cloud.account.default_subnets("us-east-1")
    assert worker["SubnetIds"] == [subnets["us-east-1c"].id, subnets["us-east-1a"].id]
    assert Path(config["auth"]["ssh_private_key"]).stat().st_mode & 0o777 == 0o600
    (group,) = ray_cloud.client().describe_security_groups(GroupIds=worker["SecurityGroupIds"])[
        "SecurityGroups"
    ]
    assert {
        (rule.get("FromPort"), source.get("CidrIp") or source["GroupId"])
        for rule in group["IpPermissions"]
        for source in rule["IpRanges"] + rule["UserIdGroupPairs"]
    } == {(22, "203.0.113.7/32"), (443, "198.51.100.0/24"), (None, group["GroupId"])}
    name = config["head_node"]["IamInstanceProfile"]["Name"]
    assert ray_cloud.client("iam").get_instance_profile(InstanceProfileName=name)["InstanceProfile"]["Roles"]
    assert "IamInstanceProfile" not in worker
    assert json.dumps(ray_up()) == json.dumps(config)


def test_a_newer_image_does_not_replace_a_running_cluster(ray_cloud, ray_up):
    config = ray_up()
    NodeProvider(config["provider"], "example").create_node(
        node_config(config, "head"), {"ray-user-node-type": "head"}, 1
    )
    ray_cloud.images.insert(
        0, type(ray_cloud.images[0])("newer", "1", parameter=ray_cloud.images[0].parameter)
    )
    ray_cloud.my_address = None
    again = ray_up()
    assert node_config(again, "head") == node_config(config, "head")
    assert node_config(again)["ImageId"] != node_config(config)["ImageId"]


def test_resources_are_those_that_rays_provider_finds(ray_cloud, example):
    for name in ("g5.xlarge", "c7g.large", "inf2.xlarge"):
        example["available_node_types"][name] = {
            "node_config": {"InstanceType": name},
            "resources": {"own": 1},
        }
    example["provider"]["aws_credentials"] = {
        "aws_access_key_id": ray_cloud.account.id,
        "aws_secret_access_key": "s",
    }
    ours = NodeProvider.fillout_available_node_types_resources(example)
    assert {call.access_key for call in ray_cloud.calls} == {ray_cloud.account.id}
    assert ours == AWSNodeProvider.fillout_available_node_types_resources(example)
    assert ours["available_node_types"]["g5.xlarge"]["resources"]["GPU"] == 1


def test_what_the_file_settles_is_left_alone(ray_cloud, ray_up, example):
    ec2 = ray_cloud.client()
    group = ec2.create_security_group(GroupName="mine", Description="mine")["GroupId"]
    settled = {"ImageId": "ami-12345678", "KeyName": "mine", "SecurityGroupIds": [group]}
    ec2.create_launch_template(LaunchTemplateName="lab", LaunchTemplateData=settled)
    node_config(example).update(LaunchTemplate={"LaunchTemplateName": "lab", "Version": 1})
    node_config(example, "head").update(settled, IamInstanceProfile={"Name": "mine"})
    example["auth"]["ssh_private_key"] = "~/mine.pem"
    ray_cloud.calls.clear()
    assert settled.items() <= node_config(ray_up()).items()
    assert all(call.action.startswith("Describe") for call in ray_cloud.calls)


@pytest.mark.parametrize(
    ("section", "change", "words"),
    [
        ("auth", {"ssh_private_key": "~/mine.pem"}, "KeyName"),
        ("provider", {"availability_zone": "us-east-1q"}, "no subnet in us-east-1q"),
    ],
)
def test_mistakes_are_named(ray_up, example, section, change, words):
    example[section].update(change)
    with pytest.raises(InputError, match=words):
        ray_up()


def test_a_named_key_pair_is_found_or_made_as_rays_provider_does(ray_cloud, ray_up, example, tmp_path):
    def chosen(name):
        example["provider"]["key_pair"] = {"key_name": name}
        config = ray_up()
        return node_config(config)["KeyName"], Path(config["auth"]["ssh_private_key"]).relative_to(tmp_path)

    assert chosen("new") == chosen("new") == ("new", Path(".ssh/new.pem"))
    for name in ("mine", "a-colleagues"):
        ray_cloud.client().create_key_pair(KeyName=name)
    (tmp_path / ".ssh/mine.pem").write_text("my key")
    assert chosen("mine") == ("mine", Path(".ssh/mine.pem"))
    assert (tmp_path / ".ssh/mine.pem").read_text() == "my key"
    assert chosen("a-colleagues") == ("a-colleagues_key-1", Path(".ssh/a-colleagues_key-1.pem"))


def test_a_head_that_has_the_default_key_under_the_named_prefix_keeps_it(ray_cloud, ray_up, example):
    config = ray_up()
    provider = NodeProvider(config["provider"], "example")
    (head,) = provider.create_node(node_config(config), {"ray-node-type": "head"}, 1)

    example["provider"]["key_pair"] = {"key_name": "tidemill-ray"}
    again = ray_up()
    assert (node_config(again), again["auth"]) == (node_config(config), config["auth"])
    ray_cloud.client().terminate_instances(InstanceIds=[head])
    assert node_config(ray_up())["KeyName"] == "tidemill-ray"


def test_max_price_holds_for_a_nodes_life_and_no_fallback_passes_it(ray_cloud, ray_up, example, caplog):
    options = node_config(example)["InstanceMarketOptions"]["SpotOptions"] = {"MaxPrice": 0.25}
    config = ray_up()
    assert "stays on spot" in caplog.text
    provider = NodeProvider(config["provider"], "example")
    provider.create_node(node_config(config), {}, 1)
    for name in ("c6a.xlarge", "c6i.xlarge", "m6a.xlarge"):
        ray_cloud.set_spot_price(name, 0.26)
    ray_cloud.advance(121)
    assert provider.non_terminated_nodes({}) == []
    with pytest.raises(NodeLaunchException) as raised:
        provider.create_node(node_config(config), {}, 1)
    assert (raised.value.category, len(ray_cloud.launched())) == ("SpotMaxPriceTooLow", 1)
    options["MaxPrice"] = "MAX_HOURLY_PRICE"
    with pytest.raises(InputError, match="dollars an hour"):
        ray_up()
