"""The scheduler's address. A client in this process that has the address and no key is told the cure."""

# Dask's connectors have few annotations.
# mypy: allow-untyped-calls

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from distributed.comm.registry import backends
from distributed.comm.tcp import TLSBackend, TLSConnector

from tidemill.model.errors import InputError

_own_locations: set[str] = set()


class _Connector(TLSConnector):
    async def connect(self, address: str, deserialize: bool = True, **connection_args: Any) -> Any:
        if address in _own_locations and connection_args.get("ssl_context") is None:
            raise InputError(
                "A TidemillCluster's address is not enough to connect, as its scheduler asks for the "
                "cluster's key. Use Client(cluster), or add security=cluster.security."
            )
        return await super().connect(address, deserialize, **connection_args)


class _Backend(TLSBackend):
    _connector_class = _Connector


@contextmanager
def scheduler_address(port: int) -> Iterator[str]:
    if type(backends.get("tls")) is TLSBackend:  # another library's own stays
        backends["tls"] = _Backend()
    location = f"127.0.0.1:{port}"
    _own_locations.add(location)
    try:
        yield f"tls://{location}"
    finally:
        _own_locations.discard(location)
