"""One node of a Ray cluster.

It drives Ray's Node class, as `ray start` does. That command would also start a client server on a fixed
port and a process that probes three clouds' metadata addresses, and asks for a route to a public address.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from .base import Engine
from .ray_demand import RANK_LABEL, read_load
from .ray_versions import version_problem
from .scaling import Load
from .settings import LOOPBACK, EngineError, RankSettings

OBJECT_STORE_SHARE = 0.3
MIN_OBJECT_STORE_BYTES = 80 << 20
MAX_MACOS_OBJECT_STORE_BYTES = 2 << 30
SHARED_MEMORY = "/dev/shm"
PROCESSES = "/proc"
GCS_TIMEOUT_S = 30
START_TRIES = 3
# Despite its name: with this, Ray takes loopback for its address wherever it was not given one.
_NO_ADDRESS_SEARCH = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_REQUIRED_PROCESSES = ("raylet", "gcs_server")


class RayEngine(Engine):
    def __init__(self, settings: RankSettings, module_folders: Sequence[str]) -> None:
        super().__init__(settings, module_folders)
        self._node: Any = None
        self._cleanup = contextlib.ExitStack()
        self._node_ids: dict[int, bytes] = {}
        self._variables = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": settings.token,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "off",  # or the dashboard reports that reports are off
            # So that request_resources() reports to where the demand is read.
            "RAY_enable_autoscaler_v2": "1",
            "RAY_LOGGER_LEVEL": os.environ.get(
                "RAY_LOGGER_LEVEL", "info" if settings.is_verbose else "warning"
            ),
        }
        # Ray reads these when it is imported.
        os.environ.update({**self._variables, **_NO_ADDRESS_SEARCH})
        os.environ.pop("RAY_ADDRESS", None)
        if problem := version_problem(importlib.import_module("ray").__version__):
            raise EngineError(problem)
        # Slow, so a worker does it while the head starts.
        self._messages: Any = importlib.import_module("ray.core.generated.autoscaler_pb2")

    def start_head(self) -> str:
        self._start(
            gcs_server_port=0,
            no_monitor=True,
            include_dashboard=True,
            dashboard_host=LOOPBACK,
            dashboard_port=0,
        )
        if self.settings.has_dashboard:
            self.dashboard_port = int(self._node.webui_url.rpartition(":")[2])
        return str(self._node.gcs_address)

    def start_worker(self, address: str) -> None:
        self._start(gcs_address=address)

    def _start(self, **options: Any) -> None:
        """A raylet gives its helpers a fixed 15 s to start, which a cold disk or a high load can exceed."""
        for tries_left in reversed(range(START_TRIES)):
            try:
                self._start_once(**options)
                return
            except Exception as error:
                if not tries_left or "timed out during startup" not in str(error):
                    raise
                self.stop()

    def _start_once(self, **options: Any) -> None:
        from ray._private.parameter import RayParams

        settings = self.settings
        store_bytes = object_store_bytes(settings.memory_bytes)
        parameters = RayParams(
            node_ip_address=settings.address,
            node_name=f"rank-{settings.rank}",
            labels={RANK_LABEL: str(settings.rank)},
            num_cpus=settings.cpus,
            num_gpus=settings.gpus,
            memory=max(settings.memory_bytes - store_bytes, MIN_OBJECT_STORE_BYTES),
            object_store_memory=store_bytes,
            temp_dir=self._cleanup.enter_context(short_path(settings.folder)),
            dashboard_agent_listen_port=0,  # any free port, as the others are by default
            **options,
        )
        self._node = self._node_class()(
            parameters, head=not settings.rank, shutdown_at_exit=False, spawn_reaper=False
        )

    def _node_class(self) -> Any:
        from ray._private.node import Node

        engine = self

        class JobNode(Node):
            def start_api_server(self, **options: Any) -> None:
                if engine.settings.has_dashboard:
                    # Where it finds this file, the dashboard leaves the metadata addresses alone.
                    with open(engine.path("ray_bootstrap_config.yaml"), "w") as file:
                        file.write("{}\n")
                    with _variable("HOME", engine.settings.folder):
                        super().start_api_server(**options)

            def start_raylet(self, *arguments: Any, **options: Any) -> None:
                # Tasks import the user's modules from this rank's copy.
                folders = [*engine.module_folders, *filter(None, [os.environ.get("PYTHONPATH")])]
                with _variable("PYTHONPATH", os.pathsep.join(folders)):
                    super().start_raylet(*arguments, **options)

        return JobNode

    def work_on_head(self) -> None:
        """Ray's head always does."""

    def command_variables(self) -> dict[str, str]:
        address = {"RAY_ADDRESS": self._node.gcs_address}
        return {**self._variables, **address, **(_NO_ADDRESS_SEARCH if self.settings.is_local else {})}

    def load(self) -> Load:
        reply = self._messages.GetClusterResourceStateReply()
        reply.ParseFromString(self._node.get_gcs_client().get_cluster_resource_state(GCS_TIMEOUT_S))
        state = reply.cluster_resource_state
        load, self._node_ids = read_load(state, self.range.maximum)
        return load

    def drain(self, ranks: Sequence[int]) -> list[int]:
        """Ray refuses for a node that runs anything, or holds the first copy of an object."""
        client, why = self._node.get_gcs_client(), self._messages.DRAIN_NODE_REASON_IDLE_TERMINATION
        return [rank for rank in ranks if client.drain_node(self._node_ids[rank].hex(), why, "idle", 0)[0]]

    def is_alive(self) -> bool:
        return self._node is not None and not any(
            kind in _REQUIRED_PROCESSES for kind, _ in self._node.dead_processes()
        )

    def stop(self) -> None:
        # Ray brings its own, which its import puts on the path.
        if psutil := sys.modules.get("psutil"):
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    process.kill()
        self._cleanup.close()

    def log_files(self) -> list[str]:
        return [self.path(f"session_latest/logs/{name}.err") for name in _REQUIRED_PROCESSES]


def object_store_bytes(memory_bytes: int) -> int:
    """Ray's usual share, of the job's memory and not the machine's."""
    has_shared_memory = os.path.isdir(SHARED_MEMORY)
    most = shutil.disk_usage(SHARED_MEMORY).free * 0.9 if has_shared_memory else MAX_MACOS_OBJECT_STORE_BYTES
    return int(max(MIN_OBJECT_STORE_BYTES, min(memory_bytes * OBJECT_STORE_SHARE, most)))


@contextlib.contextmanager
def short_path(folder: str) -> Iterator[str]:
    """Another name for the folder: Ray puts sockets there, whose paths may have about 100 bytes.

    On Linux the name ends with this process, even if that is killed.
    """
    with contextlib.ExitStack() as cleanup:
        descriptor = os.open(folder, os.O_RDONLY)
        cleanup.callback(os.close, descriptor)
        path = f"{PROCESSES}/{os.getpid()}/fd/{descriptor}"
        if not os.path.isdir(path):
            path = f"/tmp/tm-{os.urandom(6).hex()}"
            os.symlink(folder, path)
            cleanup.callback(os.unlink, path)
        yield path


@contextlib.contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({} if before is None else {name: before})
