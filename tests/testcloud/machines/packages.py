"""What test machines install from, on the router: an apt repository and a container registry."""

import base64
import hashlib
import re
from urllib.parse import unquote

from tests.testcloud.aws.wire import handles
from tests.testcloud.image import images_folder
from tests.testcloud.machines.container_images import MANIFEST_TYPE, container_images_folder
from tests.testcloud.machines.network import GATEWAY

INDEX_PORT, APT_PORT, REGISTRY_PORT = 8080, 8081, 5000
# Machines find this name at the router.
ECR_HOST = "123456789012.dkr.ecr.eu-west-1.amazonaws.com"
_NOT_FOUND = 404, {}, b""


def apt_repository(request):
    # apt names a downloaded file with its version's colon escaped, and asks for it with that escaped again.
    file = images_folder() / "apt" / unquote(request.path).rpartition("/")[2]
    return (200, {}, file) if file.is_file() else _NOT_FOUND


class Registry:
    """The pulling half of the OCI distribution API."""

    busybox = f"{GATEWAY}:{REGISTRY_PORT}/busybox"
    python = f"{GATEWAY}:{REGISTRY_PORT}/python"  # with pip and venv
    credentials = None  # (user, password), which it then demands

    def respond(self, request):
        if self.credentials:
            expected = "Basic " + base64.b64encode(":".join(self.credentials).encode()).decode()
            if request.headers.get("Authorization") != expected:
                return 401, {"WWW-Authenticate": 'Basic realm="registry"'}, b""
        if request.path == "/v2/":
            return 200, {}, b"{}"
        found = re.fullmatch(r"/v2/(\w+)/(manifests|blobs)/([\w:]+)", request.path)
        file = found and container_images_folder() / (found[3] if found[2] == "blobs" else found[1])
        if not (file and file.is_file()):
            return _NOT_FOUND
        if found[2] == "blobs":
            return 200, {}, file
        digest = "sha256:" + hashlib.sha256(file.read_bytes()).hexdigest()
        return 200, {"Content-Type": MANIFEST_TYPE, "Docker-Content-Digest": digest}, file


def _ecr_credentials(cloud, region):
    return "AWS", f"password-of-{cloud.account.id}-for-{region}"


@handles("GetAuthorizationToken", "ecr")
def _get_authorization_token(cloud, call):
    """moto's token would be the same in every region."""
    token = base64.b64encode(":".join(_ecr_credentials(cloud, call.region)).encode()).decode()
    return {"authorizationData": [{"authorizationToken": token}]}


def ecr_registry(cloud, request):
    registry = Registry()
    registry.credentials = _ecr_credentials(cloud, ECR_HOST.split(".")[3])
    return registry.respond(request)
