"""Finds the image that a machine boots from."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass, replace

from tidemill.model.machines import Fault
from tidemill.model.offers import Offer
from tidemill.providers.base import ProviderError
from tidemill.providers.ec2.aws.cache import MemoryCache
from tidemill.providers.ec2.aws.errors import CREDENTIAL_CODES, AwsError
from tidemill.providers.ec2.aws.session import Aws, Json, where
from tidemill.providers.ec2.catalog.instance_types import ARM64, X86_64
from tidemill.providers.ec2.settings import Ec2Pool

CANONICAL = "099720109477"
AMAZON_LINUX = "137112412989"
DEBIAN = "136693071363"
# Anyone may publish an image under any name, so a name is only ever searched for among these.
TRUSTED_OWNERS = ("self", "amazon", CANONICAL, AMAZON_LINUX, DEBIAN)
UBUNTU = "24.04"
MAX_AGE_S = 6 * 3600
USUAL_ROOT_GIB = 8
# Its open driver needs a whole NVIDIA GPU of the Turing generation or later.
_UNSUPPORTED_BY_GPU_IMAGE = re.compile(r"(g[23]s?|p2|p3(dn)?|g4ad|gr?6f)\.")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Image:
    id: str
    name: str
    arch: str
    root_device: str
    root_gib: int
    other_devices: tuple[str, ...] = ()  # further EBS volumes that it brings
    lacks_drivers: bool = False  # it stands in for a GPU image that could not be found


def lacks_driver_for(pool: Ec2Pool, instance_type: str) -> bool:
    """A pool that chooses its types and runs a script of its own may install the driver itself."""
    may_bring_one = pool.image or (pool.instance_types and (pool.setup or pool.user_data))
    return not may_bring_one and bool(_UNSUPPORTED_BY_GPU_IMAGE.match(instance_type))


class Images:
    def __init__(self, aws: Aws) -> None:
        self._aws = aws
        self._cache = MemoryCache()

    def find(self, pool: Ec2Pool, arch: str, has_gpus: bool) -> Image | None:
        """None where the pool has no image for that architecture."""
        if pool.image:
            wanted = pool.image, pool.image_owner
            named = self._cache.get(wanted, MAX_AGE_S, lambda: self._named(*wanted))
            return next((image for image in named if image.arch == arch), None)
        return self.default(arch, has_gpus)

    def for_offer(self, pool: Ec2Pool, offer: Offer) -> Image:
        image = self.find(pool, offer.arch, offer.capacity.milligpus > 0)
        if image is None:
            raise ProviderError(Fault.UNSUPPORTED, f"pool {pool.name} has no image for {offer.arch}.")
        return image

    def default(self, arch: str, has_gpus: bool) -> Image | None:
        find = self._gpu_ubuntu if has_gpus else self._ubuntu
        return self._cache.get((arch, has_gpus), MAX_AGE_S, lambda: find(arch))

    def forget(self) -> None:
        self._cache.clear()

    def _named(self, image: str, owner: str | None) -> list[Image]:
        """By id or name pattern: the newest of each architecture."""
        if re.fullmatch(r"ami-[0-9a-f]+", image):
            found, cure = self._by_id(image), "An id is valid in one region only."
        else:
            found = self._search(image, (owner,) if owner else TRUSTED_OWNERS)
            cure = "Check the pattern and image_owner."
            if not owner:
                cure = (
                    "Yours, Amazon's, Canonical's and Debian's were searched; for another's, set image_owner."
                )
        if not found:
            raise ProviderError(Fault.INVALID, f"there is no image {image!r} in {self._aws.region}. {cure}")
        return found

    def _ubuntu(self, arch: str) -> Image | None:
        debian_arch = "amd64" if arch == X86_64 else ARM64
        parameter = f"canonical/ubuntu/server/{UBUNTU}/stable/current/{debian_arch}/hvm/ebs-gp3/ami-id"
        if image := self._by_parameter(parameter):
            return image
        for release in (UBUNTU, "*.04"):
            pattern = f"ubuntu/images/hvm-ssd*/ubuntu-*-{release}-{debian_arch}-server-*"
            if found := self._search(pattern, (CANONICAL,)):
                return found[0]
        return None

    def _gpu_ubuntu(self, arch: str) -> Image | None:
        parameter = f"deeplearning/ami/{arch}/base-oss-nvidia-driver-gpu-ubuntu-{UBUNTU}/latest/ami-id"
        if image := self._by_parameter(parameter):
            return image
        pattern = f"Deep Learning*Base OSS Nvidia Driver GPU AMI (Ubuntu {UBUNTU})*"
        if image := next((i for i in self._search(pattern, ("amazon",)) if i.arch == arch), None):
            return image
        if plain := self.default(arch, has_gpus=False):
            log.warning("No %s image with GPU drivers in %s: using %s", arch, self._aws.region, plain.name)
            return replace(plain, lacks_drivers=True)
        return None

    def _by_parameter(self, name: str) -> Image | None:
        try:
            image_id = self._aws.call("ssm:GetParameter", Name=f"/aws/service/{name}")["Parameter"]["Value"]
        except AwsError as error:
            if error.code in CREDENTIAL_CODES:
                raise
            log.info("Searching by name: %s", error)
            return None
        return next(iter(self._by_id(image_id)), None)

    def _by_id(self, image_id: str) -> list[Image]:
        try:
            return [_read(found) for found in self._aws.call("DescribeImages", ImageIds=[image_id])["Images"]]
        except AwsError as error:
            if not error.code.startswith("InvalidAMIID"):
                raise
            return []

    def _search(self, pattern: str, owners: tuple[str, ...]) -> list[Image]:
        filters = [where("name", pattern), where("state", "available")]
        found = self._aws.pages("DescribeImages", Owners=list(owners), Filters=filters)
        oldest_first = sorted(found, key=lambda image: (image.get("CreationDate", ""), image.get("Name", "")))
        return list({image.arch: image for image in map(_read, oldest_first)}.values())


def _read(image: Json) -> Image:
    root_device = image.get("RootDeviceName") or "/dev/sda1"
    volumes = {one["DeviceName"]: one["Ebs"] for one in image.get("BlockDeviceMappings", ()) if "Ebs" in one}
    return Image(
        id=image["ImageId"],
        name=image.get("Name", ""),
        arch=image.get("Architecture", X86_64),
        root_device=root_device,
        root_gib=volumes.pop(root_device, {}).get("VolumeSize") or USUAL_ROOT_GIB,
        other_devices=tuple(volumes),
    )
