"""Restarts stopped nodes in place of launching new ones."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Mapping

from ray.autoscaler.tags import TAG_RAY_LAUNCH_CONFIG, TAG_RAY_NODE_KIND, TAG_RAY_USER_NODE_TYPE

from tidemill.integrations.ray.nodes import STOPPED_STATES, Node, Nodes
from tidemill.integrations.ray.tag_writer import TagWriter
from tidemill.model.machines import Fault
from tidemill.providers.ec2.aws.errors import AwsError
from tidemill.providers.ec2.aws.session import Aws
from tidemill.providers.ec2.instances.batch_calls import act_on_each

# The autoscaler lists its nodes just before it asks for more.
LISTING_MAX_AGE_S = 5.0
STOP_PAUSES_S = (0, 3, *[15] * 12)
_MUST_MATCH = (TAG_RAY_NODE_KIND, TAG_RAY_LAUNCH_CONFIG, TAG_RAY_USER_NODE_TYPE)

log = logging.getLogger(__name__)


class Reuse:
    def __init__(self, aws: Aws, nodes: Nodes, tag_writer: TagWriter) -> None:
        self._aws = aws
        self._nodes = nodes
        self._tag_writer = tag_writer
        self._lock = threading.Lock()
        self._claimed: set[str] = set()

    def restart(self, tags: Mapping[str, str], count: int) -> list[Node]:
        """Up to `count` nodes that were launched alike. Those that cannot start are passed over."""
        if TAG_RAY_LAUNCH_CONFIG not in tags:
            return []
        self._nodes.refresh(unless_newer_than_s=LISTING_MAX_AGE_S)
        with self._lock:
            stopped_nodes = self._nodes.matching(
                STOPPED_STATES, {key: tags[key] for key in _MUST_MATCH if key in tags}
            )
            free = [node for node in stopped_nodes if node.id not in self._claimed]
            claimed = sorted(free, key=lambda node: node.state != "stopped")[:count]
            self._claimed.update(node.id for node in claimed)
        try:
            stopped = self._once_stopped(claimed)
            return self._start(stopped, tags) if stopped else []
        finally:
            with self._lock:
                self._claimed.difference_update(node.id for node in claimed)

    def _once_stopped(self, nodes: list[Node]) -> list[Node]:
        for pause_s in STOP_PAUSES_S:
            if all(node.state != "stopping" for node in nodes):
                break
            time.sleep(pause_s)
            self._nodes.refresh()
        return [node for node in nodes if node.state == "stopped"]

    def _start(self, nodes: list[Node], tags: Mapping[str, str]) -> list[Node]:
        # Tags first, or Ray could see a running node that still claims to be set up.
        self._nodes.tagged(nodes, tags)
        self._tag_writer.write_now([node.id for node in nodes], tags)
        try:
            refused = act_on_each(self._aws, "StartInstances", [node.id for node in nodes])
        except AwsError as error:
            if error.failure.fault == Fault.UNKNOWN:
                raise
            log.warning("Launching new nodes, since the stopped ones did not start: %s", error)
            return []
        started = [node for node in nodes if node.id not in refused]
        self._nodes.changed(started, "pending")
        return started
