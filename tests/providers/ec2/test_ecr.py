import base64

import pytest

from tests.testcloud.machines import packages  # noqa: F401 (registers ECR's handler)
from tidemill.providers.ec2.resources.ecr import EcrLogins
from tidemill.providers.ec2.settings import Ec2Site

SITE = Ec2Site("site", "ec2", "us-east-1")


def test_the_token_is_for_the_images_region_and_is_reused(cloud):
    registries = EcrLogins(SITE)
    for image in ("dkr.ecr.eu-west-1.amazonaws.com/a/b:1", "dkr-ecr.eu-west-1.on.aws/c"):
        login = base64.b64decode(registries.login(f"123456789012.{image}")).decode()
        assert login == f"AWS:password-of-{cloud.account.id}-for-eu-west-1"
    assert len(cloud.calls) == 1


@pytest.mark.parametrize(
    "image",
    [
        "python:3.12",
        "public.ecr.aws/docker/library/python",
        "123456789012.dkr.ecr.us-east-1.amazonaws.com.example.com/a",
        "example.com/123456789012.dkr.ecr.us-east-1.amazonaws.com/a",
    ],
)
def test_no_other_registry_is_given_a_token(cloud, image):
    assert EcrLogins(SITE).login(image) == ""
    assert cloud.calls == []
