"""The keys of a cluster file's `provider` section that have an effect."""

from __future__ import annotations

from collections.abc import Mapping

from tidemill.inputs.names import suggest

_OF_THE_PROVIDER = (
    *("region", "availability_zone", "use_internal_ips", "cache_stopped_nodes", "security_group"),
    *("key_pair", "aws_credentials", "ssh_cidrs", "keep_stopped_minutes"),
)
# Ray reads these itself, whatever the provider.
_OF_RAY = (
    *("type", "module", "disable_node_updaters", "disable_launch_config_check", "foreground_node_launch"),
    *("worker_liveness_check", "worker_rpc_drain", "use_external_head_ip"),
)
_CURES = {
    "cloudwatch": "install and configure the CloudWatch agent in setup_commands",
    "tags": "give tags in a node_config's TagSpecifications",
    "subnet_id": "give subnets in a node_config's SubnetIds",
}


def ignored_keys(provider: Mapping[str, object]) -> dict[str, str]:
    """Each with what to do instead."""
    return {
        key: _CURES.get(key) or f"there is no such setting. {suggest(key, _OF_THE_PROVIDER)}".rstrip(".")
        for key in provider
        if key not in (*_OF_THE_PROVIDER, *_OF_RAY) and not key.startswith("_")
    }
