"""The variables that an attempt's processes get."""

from __future__ import annotations

from tidemill.agent.context import NodeContext
from tidemill.agent.system.gpus import gpus_of
from tidemill.agent.system.interfaces import gloo_variables
from tidemill.protocol.messages import Start


def job_environment(start: Start, context: NodeContext, own: dict[str, str]) -> dict[str, str]:
    """`own` holds what Tidemill sets for this attempt, which the user's variables do not override."""
    env = {**(start.inherited or context.base_env), "PYTHONUNBUFFERED": "1"}
    if start.path and context.is_controller_host:
        env["PATH"] = start.path
    env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus_of(start, context))
    if start.gpu_devices and context.settings.is_shared:
        env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # as nvidia-smi numbers them; CUDA puts the fastest first
    if context.settings.is_shared and start.env.get("TIDEMILL_NODES", "1") != "1":
        env = {**gloo_variables(start.env.get("TIDEMILL_ADDRESS", "")), **env}
    env.update(start.env)
    env.update(start.secrets)
    env.update(own)
    return env
