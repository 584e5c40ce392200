"""The scheduler's address: TLS under a scheme of its own, so that a client with no key is told why."""

# Dask's connectors have few annotations.
# mypy: allow-untyped-calls

from __future__ import annotations

from typing import Any

from distributed.comm.registry import backends
from distributed.comm.tcp import TLSBackend, TLSConnector

from tidemill.model.errors import InputError

SCHEME = "tidemill"


class _Connector(TLSConnector):
    async def connect(self, address: str, deserialize: bool = True, **connection_args: Any) -> Any:
        if connection_args.get("ssl_context") is None:
            raise InputError(
                "A TidemillCluster's address is not enough to connect, as its scheduler asks for the "
                "cluster's key. Use Client(cluster) or cluster.get_client(), in the script that made it."
            )
        return await super().connect(address, deserialize, **connection_args)


class Backend(TLSBackend):
    """Other processes find it through an entry point."""

    _connector_class = _Connector


def scheduler_address(port: int) -> str:
    backends.setdefault(SCHEME, Backend())
    return f"{SCHEME}://127.0.0.1:{port}"
