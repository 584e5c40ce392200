"""Machine images and the public SSM parameters that name them."""

import hashlib
from dataclasses import dataclass, field

from tests.testcloud.aws.listing import filtered
from tests.testcloud.aws.wire import ApiError, handles, refuse_dry_run

CANONICAL, AMAZON_LINUX, DEEP_LEARNING = "099720109477", "137112412989", "898082745236"


@dataclass
class Image:
    name: str
    owner: str
    architecture: str = "x86_64"
    created: str = "2026-06-01T00:00:00.000Z"
    root_device: str = "/dev/sda1"
    root_gib: int = 8
    delete_on_termination: bool = True
    parameter: str | None = None
    tags: dict = field(default_factory=dict)
    region: str | None = None  # a public image has a copy in each

    def id_in(self, region):
        return "ami-" + hashlib.sha256(f"{region} {self.name}".encode()).hexdigest()[:17]

    def describe(self, region):
        disk = {
            "VolumeSize": self.root_gib,
            "VolumeType": "gp3",
            "DeleteOnTermination": self.delete_on_termination,
        }
        return {
            "ImageId": self.id_in(region),
            "Name": self.name,
            "OwnerId": self.owner,
            "Architecture": self.architecture,
            "CreationDate": self.created,
            "State": "available",
            "ImageType": "machine",
            "PlatformDetails": "Linux/UNIX",
            "VirtualizationType": "hvm",
            "RootDeviceType": "ebs",
            "RootDeviceName": self.root_device,
            "BlockDeviceMappings": [
                {"DeviceName": "/dev/sdb", "VirtualName": "ephemeral0"},
                {"DeviceName": self.root_device, "Ebs": disk},
            ],
        }


def public_images():
    images = []
    for arch, debian_arch in (("x86_64", "amd64"), ("arm64", "arm64")):
        for version, codename, disk, folder in (
            ("24.04", "noble", "gp3", "ssd-gp3"),
            ("22.04", "jammy", "gp2", "ssd"),
        ):
            name = f"ubuntu/images/hvm-{folder}/ubuntu-{codename}-{version}-{debian_arch}-server-"
            path = f"canonical/ubuntu/server/{version}/stable/current/{debian_arch}/hvm/ebs-{disk}/ami-id"
            images.append(Image(name + "20260601", CANONICAL, arch, parameter=path))
            images.append(Image(name + "20250101", CANONICAL, arch, created="2025-01-01T00:00:00.000Z"))
            prefix = "Deep Learning ARM64" if arch == "arm64" else "Deep Learning"
            name = f"{prefix} Base OSS Nvidia Driver GPU AMI (Ubuntu {version}) 20260601"
            path = f"deeplearning/ami/{arch}/base-oss-nvidia-driver-gpu-ubuntu-{version}/latest/ami-id"
            images.append(Image(name, DEEP_LEARNING, arch, root_gib=75, parameter=path))
        name = f"al2023-ami-2023.9.20260601.0-kernel-6.1-{arch}"
        path = f"ami-amazon-linux-latest/al2023-ami-kernel-default-{arch}"
        images.append(Image(name, AMAZON_LINUX, arch, root_device="/dev/xvda", parameter=path))
    return images


def _in_region(cloud, region):
    return [image for image in cloud.images if image.region in (None, region)]


def _by_parameter(cloud, name):
    return next((i for i in cloud.images if i.parameter and name == f"/aws/service/{i.parameter}"), None)


def find_image(cloud, region, image_id):
    if image_id.startswith("resolve:ssm:"):
        image = _by_parameter(cloud, image_id.removeprefix("resolve:ssm:"))
    else:
        image = next((image for image in _in_region(cloud, region) if image.id_in(region) == image_id), None)
    if not image:
        raise ApiError("InvalidAMIID.NotFound", f"The image id '[{image_id}]' does not exist")
    return image


@handles("DescribeImages")
def _describe_images(cloud, call):
    refuse_dry_run(call)
    images = [find_image(cloud, call.region, one) for one in call.params.get("ImageIds", [])]
    images = images or _in_region(cloud, call.region)
    if owners := call.params.get("Owners"):
        aliases = {"self": [cloud.account.id], "amazon": [CANONICAL, AMAZON_LINUX, DEEP_LEARNING]}
        images = [i for i in images if any(i.owner in aliases.get(owner, [owner]) for owner in owners)]
    fields = {
        "name": lambda image: image.name,
        "image-id": lambda image: image.id_in(call.region),
        "architecture": lambda image: image.architecture,
        "owner-id": lambda image: image.owner,
        "state": lambda _: "available",
        "image-type": lambda _: "machine",
        "root-device-type": lambda _: "ebs",
        "virtualization-type": lambda _: "hvm",
    }
    return {"Images": [image.describe(call.region) for image in filtered(images, call, fields)]}


def _parameter(cloud, region, name):
    image = _by_parameter(cloud, name)
    return image and {"Name": name, "Type": "String", "Value": image.id_in(region), "Version": 1}


@handles("GetParameter", "ssm")
def _get_parameter(cloud, call):
    name = call.params["Name"]
    if not name.startswith("/aws/service/"):
        return None
    if parameter := _parameter(cloud, call.region, name):
        return {"Parameter": parameter}
    raise ApiError("ParameterNotFound", "")


@handles("GetParameters", "ssm")
def _get_parameters(cloud, call):
    found = {name: _parameter(cloud, call.region, name) for name in call.params["Names"]}
    return {
        "Parameters": [parameter for parameter in found.values() if parameter],
        "InvalidParameters": [name for name, parameter in found.items() if not parameter],
    }
