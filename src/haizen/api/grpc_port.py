"""One gRPC port."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import grpc

from haizen.api.grpc_observed import GrpcObserved
from haizen.api.listener import Address, bind
from haizen.core.errors import SetupError
from haizen.serving.observer import observer

_UNTIL_CLOSED_AGAIN = 1e8  # Seconds.


class GrpcPort:
    def __init__(
        self,
        where: Address,
        services: Sequence[Any],
        max_bytes: int,
        closing: asyncio.Event | None = None,
        is_private: bool = False,
    ) -> None:
        """`services` are gRPC's generic handlers. `closing` is set when the port starts to close."""
        if not is_private and (watching := observer()):
            services = [GrpcObserved(each, watching) for each in services]
        self._closing = closing or asyncio.Event()
        options = [("grpc.max_receive_message_length", max_bytes), ("grpc.so_reuseport", 0)]
        self._server = grpc.aio.server(handlers=services, options=options)
        bind(where).close()  # gRPC does not say why it cannot listen.
        target = f"[{where.host}]:{where.port}" if ":" in where.host else f"{where.host}:{where.port}"
        try:
            if where.tls:
                certificate, key = (Path(each).read_bytes() for each in where.tls)
                self.port = self._server.add_secure_port(
                    target, grpc.ssl_server_credentials([(key, certificate)])
                )
            else:
                self.port = self._server.add_insecure_port(target)
        except (RuntimeError, OSError) as error:
            raise SetupError(f"cannot listen for gRPC on {target} ({where.setting}): {error}") from None

    async def run(self) -> None:
        await self._server.start()
        await self._closing.wait()
        await self._server.stop(_UNTIL_CLOSED_AGAIN)

    def close(self) -> None:
        if self._closing.is_set():
            self._hurry = asyncio.create_task(self._server.stop(None))
        self._closing.set()
