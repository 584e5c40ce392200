"""What one region has is unknown in another."""

import pytest
from botocore.exceptions import ClientError

EAST, WEST = "us-east-1", "us-west-2"
PUBLIC_KEY = b"ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIOMqqnkVzrm0SdG6UOoqKLsabgH5C9okWi0dh2l9GKJl"


def error_of(call, **parameters):
    with pytest.raises(ClientError) as caught:
        call(**parameters)
    return caught.value.response["Error"]["Code"]


def test_ids_images_keys_and_quotas_belong_to_one_region(cloud):
    east, west = cloud.client(region=EAST), cloud.client(region=WEST)
    cloud.throttling, public, own = False, cloud.images[0], cloud.add_image("own", EAST)
    east.import_key_pair(KeyName="mine", PublicKeyMaterial=PUBLIC_KEY)
    cloud.set_quota(2, region=EAST)
    one = {"InstanceType": "c6a.large", "MinCount": 1, "MaxCount": 1}
    (made,) = east.run_instances(**one, ImageId=own.id_in(EAST), KeyName="mine")["Instances"]

    in_west = one | {"ImageId": public.id_in(WEST)}
    for code, change in [
        ("InvalidAMIID.NotFound", {"ImageId": public.id_in(EAST)}),
        ("InvalidAMIID.NotFound", {"ImageId": own.id_in(WEST)}),
        ("InvalidKeyPair.NotFound", {"KeyName": "mine"}),
        ("InvalidSubnetID.NotFound", {"SubnetId": made["SubnetId"]}),
        ("InvalidGroup.NotFound", {"SecurityGroupIds": [made["SecurityGroups"][0]["GroupId"]]}),
    ]:
        assert error_of(west.run_instances, **in_west | change) == code
    assert (
        error_of(west.terminate_instances, InstanceIds=[made["InstanceId"]]) == "InvalidInstanceID.NotFound"
    )
    assert west.describe_images(Owners=["self"])["Images"] == []
    assert error_of(east.run_instances, **one, ImageId=public.id_in(EAST)) == "VcpuLimitExceeded"
    west.run_instances(**in_west)
    assert [each.region for each in sorted(cloud.instances(), key=lambda i: i.hourly_usd)] == [EAST, WEST]


def test_a_region_that_is_not_enabled_does_not_know_the_keys(cloud):
    def enabled():
        return [each["RegionName"] for each in cloud.client().describe_regions()["Regions"]]

    assert error_of(cloud.client(region="af-south-1").describe_regions) == "AuthFailure"
    assert error_of(cloud.client("sts", "af-south-1").get_caller_identity) == "InvalidClientTokenId"
    assert "af-south-1" not in enabled()
    cloud.enable_region("af-south-1")
    assert "af-south-1" in enabled()
    assert cloud.client(region="af-south-1").describe_instances()["Reservations"] == []
