"""The key with which Ray logs in to its nodes."""

from __future__ import annotations

from pathlib import Path

from ray.autoscaler.tags import NODE_KIND_HEAD, TAG_RAY_NODE_KIND

from tidemill.integrations.ray.nodes import ALIVE, STOPPED_STATES, Nodes
from tidemill.model.errors import InputError
from tidemill.providers.ec2.aws.errors import AwsError
from tidemill.providers.ec2.aws.session import Aws, Json
from tidemill.providers.ec2.resources import ssh_keys

KEY_FILE = "~/.ssh/tidemill-ray"
MAX_NAMES = 600  # as in Ray


def provide_key(aws: Aws, config: Json, node_configs: dict[str, Json]) -> None:
    auth = config.setdefault("auth", {})
    auth.setdefault("ssh_user", "ubuntu")
    if "ssh_private_key" in auth:
        for name, node_config in node_configs.items():
            if not {"KeyName", "UserData", "LaunchTemplate"} & set(node_config):
                raise InputError(f"auth names ssh_private_key, so node type {name} needs that key's KeyName.")
        return
    if wanted := (config["provider"].get("key_pair") or {}).get("key_name"):
        key_name, path = _pair_in_use(aws, config["cluster_name"], wanted) or _named_pair(aws, wanted)
    else:
        path, labels = Path(KEY_FILE).expanduser(), {"ray-autoscaler": "true"}
        key_name = ssh_keys.import_key_pair(aws, "tidemill-ray", ssh_keys.public_key(path), labels)
    auth["ssh_private_key"] = str(path)
    for node_config in node_configs.values():
        node_config["KeyName"] = key_name


def _pair_in_use(aws: Aws, cluster_name: str, wanted: str) -> tuple[str, Path] | None:
    """A head may have the default key, under a name that begins with the wanted one.

    With any other, Ray could not log in to that head, and would replace it.
    """
    path = Path(KEY_FILE).expanduser()
    if not path.exists():
        return None
    name, nodes = ssh_keys.pair_name(wanted, ssh_keys.public_key(path)), Nodes(aws, cluster_name)
    nodes.refresh()
    heads = nodes.matching((*ALIVE, *STOPPED_STATES), {TAG_RAY_NODE_KIND: NODE_KIND_HEAD})
    return (name, path) if any(head.key_name == name for head in heads) else None


def _named_pair(aws: Aws, wanted: str) -> tuple[str, Path]:
    """By Ray's rule: the first of NAME, NAME_key-1... that both EC2 and ~/.ssh have, or that neither has."""
    in_ec2 = {pair["KeyName"] for pair in aws.call("DescribeKeyPairs")["KeyPairs"]}
    for name in (wanted, *(f"{wanted}_key-{number}" for number in range(1, MAX_NAMES))):
        path = Path(f"~/.ssh/{name}.pem").expanduser()
        if (name in in_ec2) == path.exists() and (name in in_ec2 or _create(aws, name, path)):
            return name, path
    raise InputError(f"~/.ssh has the key of no key pair named after {wanted}. Choose another key_name.")


def _create(aws: Aws, name: str, path: Path) -> bool:
    """False if someone else has just taken the name."""
    try:
        aws.call("ImportKeyPair", KeyName=name, PublicKeyMaterial=ssh_keys.public_key(path).encode())
    except AwsError as error:
        path.unlink()
        if error.code != "InvalidKeyPair.Duplicate":
            raise
        return False
    return True
