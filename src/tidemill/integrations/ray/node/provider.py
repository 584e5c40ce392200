"""The provider as the head's autoscaler loads it: with its own botocore, and reporting its health."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path
from typing import Any

from tidemill.common.filesystem import write_atomically
from tidemill.integrations.ray.node import health
from tidemill.integrations.ray.node.installing import LIBRARIES

# Beside the folder that holds the package.
sys.path.insert(0, str(Path(__file__).parents[4].with_name(LIBRARIES)))

from tidemill.integrations.ray.node_setup import WORKER_CONFIGS
from tidemill.integrations.ray.provider import NodeProvider
from tidemill.model.machines import Fault

_PERMISSIONS = (
    " The head's role needs ec2:RunInstances and ec2:CreateTags, and iam:PassRole for a worker's profile."
)


class HeadProvider(NodeProvider):
    def __init__(self, provider_config: dict[str, Any], cluster_name: str) -> None:
        super().__init__(provider_config, cluster_name)
        self._is_proven = False

    def non_terminated_nodes(self, tag_filters: dict[str, str]) -> list[str]:
        try:
            node_ids = super().non_terminated_nodes(tag_filters)
        except Exception as error:
            self._report(str(error))
            raise
        if not self._is_proven:
            refusals = self._launch_refusals()
            self._is_proven = not refusals
            self._report("\n".join(refusals) or health.HEALTHY)
        return node_ids

    def _launch_refusals(self) -> list[str]:
        return [
            f"it may not launch node type {name}. {refusal}"
            + (_PERMISSIONS if refusal.failure.fault is Fault.DENIED else "")
            for name, node_config in self.provider_config[WORKER_CONFIGS].items()
            if (refusal := self._launcher.try_launch(node_config))
        ]

    def _report(self, text: str) -> None:
        self._is_proven &= text == health.HEALTHY
        with contextlib.suppress(OSError):  # a full disk must not stop the scaling
            write_atomically(health.report_file(os.getpid()), text, mode=0o644, sync=False)
