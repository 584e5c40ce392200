"""Ray's NodeProvider interface, on EC2. It runs where Ray runs it, with no Tidemill controller."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ray
from ray.autoscaler import node_provider
from ray.autoscaler.node_launch_exception import NodeLaunchException
from ray.autoscaler.tags import NODE_KIND_HEAD, NODE_KIND_WORKER, TAG_RAY_NODE_KIND

from tidemill.engines.ray_versions import version_problem
from tidemill.integrations.ray import node_setup, resources
from tidemill.integrations.ray.account import open_account
from tidemill.integrations.ray.launcher import Launcher
from tidemill.integrations.ray.nodes import ALIVE, Node, Nodes, from_ec2
from tidemill.integrations.ray.reuse import Reuse
from tidemill.integrations.ray.tag_writer import TagWriter
from tidemill.model.errors import InputError
from tidemill.providers.base import ProviderError
from tidemill.providers.ec2.aws.errors import AwsError
from tidemill.providers.ec2.instances.batch_calls import MAX_IDS, NOT_FOUND_CODES, act_on_each

# Threads that wait for an address share a listing of this age.
ADDRESS_MAX_AGE_S = 1.0
log = logging.getLogger(__name__)


class NodeProvider(node_provider.NodeProvider):
    """Takes the settings of Ray's AWS provider. Every method is safe from any thread."""

    max_terminate_nodes = MAX_IDS

    def __init__(self, provider_config: dict[str, Any], cluster_name: str) -> None:
        super().__init__(provider_config, cluster_name)
        self.cache_stopped_nodes = provider_config.get("cache_stopped_nodes", True)
        self._keep_stopped_minutes = provider_config.get("keep_stopped_minutes")
        self._aws = open_account(provider_config)
        self._nodes = Nodes(self._aws, cluster_name)
        self._tag_writer = TagWriter(self._aws)
        self._reuse = Reuse(self._aws, self._nodes, self._tag_writer)
        self._launcher = Launcher(self._aws, self._nodes, cluster_name)
        # Here, because Ray caches what bootstrap_config returns, also across an upgrade of Tidemill.
        if folder := provider_config.get(node_setup.ARCHIVE_FOLDER):
            node_setup.write_archive(Path(folder))

    @staticmethod
    def bootstrap_config(cluster_config: dict[str, Any]) -> dict[str, Any]:
        from tidemill.integrations.ray.bootstrap import bootstrap  # the head lacks what this imports

        return bootstrap(cluster_config)

    def prepare_for_head_node(self, cluster_config: dict[str, Any]) -> dict[str, Any]:
        return node_setup.config_for_head(cluster_config)

    @staticmethod
    def fillout_available_node_types_resources(cluster_config: dict[str, Any]) -> dict[str, Any]:
        return resources.fill_out(cluster_config)

    def non_terminated_nodes(self, tag_filters: dict[str, str]) -> list[str]:
        self._nodes.refresh()
        try:
            self._tag_writer.flush_pending({node.id for node in self._nodes.matching(ALIVE, {})})
            self._expire_stopped_workers()
        except ProviderError as error:
            log.warning("Left for the next listing: %s", error)
        return [node.id for node in self._nodes.matching(ALIVE, from_ec2(tag_filters))]

    def is_running(self, node_id: str) -> bool:
        return self._nodes.get(node_id).state == "running"

    def is_terminated(self, node_id: str) -> bool:
        return self._nodes.get(node_id).state not in ALIVE

    def node_tags(self, node_id: str) -> dict[str, str]:
        return self._nodes.get(node_id).tags

    def internal_ip(self, node_id: str) -> Any:
        node = self._nodes.get(node_id)
        self._refresh_if_missing(node.private_ip, node)
        return node.private_ip

    def external_ip(self, node_id: str) -> Any:
        node = self._nodes.get(node_id)
        self._refresh_if_missing(node.public_ip, node)
        return node.public_ip

    def set_node_tags(self, node_id: str, tags: dict[str, str]) -> None:
        self._nodes.tagged([self._nodes.get(node_id)], tags)
        self._tag_writer.write(node_id, tags)

    def create_node(self, node_config: dict[str, Any], tags: dict[str, str], count: int) -> dict[str, Any]:
        # No earlier, so that `ray down` works with any version.
        if tags.get(TAG_RAY_NODE_KIND) == NODE_KIND_HEAD and (problem := version_problem(ray.__version__)):
            raise InputError(problem)
        node_ids = []
        try:
            if self.cache_stopped_nodes:
                node_ids += [
                    node.id for node in self._reuse.restart(self._launcher.tags(node_config, tags), count)
                ]
            if len(node_ids) < count:
                launched = self._launcher.launch(node_config, tags, count - len(node_ids))
                node_ids += [instance["InstanceId"] for instance in launched]
        except ProviderError as error:
            if not node_ids:
                category = error.code if isinstance(error, AwsError) else error.failure.fault.value
                raise NodeLaunchException(category, str(error), sys.exc_info()) from error
            log.warning("Restarted %d of %d nodes, and launched none: %s", len(node_ids), count, error)
        return {node_id: {"tags": self.node_tags(node_id)} for node_id in node_ids}

    def terminate_node(self, node_id: str) -> None:
        self.terminate_nodes([node_id])

    def terminate_nodes(self, node_ids: list[str]) -> None:
        """On-demand nodes are stopped instead, unless cache_stopped_nodes is off."""
        nodes = [self._nodes.get(node_id) for node_id in node_ids]
        to_stop = [node for node in nodes if self.cache_stopped_nodes and not node.is_spot]
        refused = self._act("StopInstances", to_stop, "stopping")
        # A worker that cannot stop, being still pending, is not worth keeping. A head's disk may be.
        unstoppable = [
            node
            for node in to_stop
            if node.id in refused and node.tags.get(TAG_RAY_NODE_KIND) != NODE_KIND_HEAD
        ]
        to_end = [node for node in nodes if node.is_spot or not self.cache_stopped_nodes] + unstoppable
        for node_id, error in self._act("TerminateInstances", to_end, "shutting-down").items():
            if error.code not in NOT_FOUND_CODES:
                raise error
            if not self.is_terminated(node_id):
                log.warning(
                    "%s is not visible in EC2 yet. It stays listed, for Ray to end it again.", node_id
                )

    def _act(self, action: str, nodes: Sequence[Node], state: str) -> dict[str, AwsError]:
        refused = act_on_each(self._aws, action, [node.id for node in nodes])
        self._nodes.changed([node for node in nodes if node.id not in refused], state)
        return refused

    def _refresh_if_missing(self, address: str | None, node: Node) -> None:
        if address is None and node.state in ALIVE:
            self._nodes.refresh(unless_newer_than_s=ADDRESS_MAX_AGE_S)

    def _expire_stopped_workers(self) -> None:
        if self._keep_stopped_minutes is not None:
            cutoff = time.time() - 60 * self._keep_stopped_minutes
            stopped = self._nodes.matching(["stopped"], {TAG_RAY_NODE_KIND: NODE_KIND_WORKER})
            expired = [node for node in stopped if node.stopped_at and node.stopped_at < cutoff]
            self._act("TerminateInstances", expired, "shutting-down")
