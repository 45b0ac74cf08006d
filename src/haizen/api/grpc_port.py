"""One gRPC port."""

import asyncio
import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import grpc

from haizen.api.crowd import CROWD
from haizen.api.grpc_observed import GrpcObserved
from haizen.api.grpc_wrapping import WrappedService
from haizen.api.listener import Address, bind
from haizen.api.unseen_clients import UNSEEN
from haizen.core.errors import SetupError
from haizen.core.settings import UPLOAD_STALL_SECONDS
from haizen.serving.observer import observer

_UNTIL_CLOSED_AGAIN = 1e8  # Seconds.


class _Awaited(WrappedService):
    """Tells the connections that wait for an answer from those that are idle."""

    def _wrapped(self, handler: Any, method: str) -> Any:
        async def answer(request: Any, context: Any) -> Any:
            with UNSEEN.answering(context):
                return await handler.unary_unary(request, context)

        return handler._replace(unary_unary=answer) if handler.unary_unary else handler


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
        services = services if is_private else [_Awaited(each) for each in services]
        self._closing, self._is_private = closing or asyncio.Event(), is_private
        CROWD.allow_many()
        options = [
            ("grpc.max_receive_message_length", max_bytes),
            ("grpc.so_reuseport", 0),
            ("grpc.server_handshake_timeout_ms", int(UPLOAD_STALL_SECONDS * 1000)),
            ("grpc.max_allowed_incoming_connections", CROWD.high_descriptor),
        ]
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
        with contextlib.nullcontext() if self._is_private else UNSEEN.watching(self.port):
            await self._closing.wait()
        await self._server.stop(_UNTIL_CLOSED_AGAIN)

    def close(self) -> None:
        if self._closing.is_set():
            self._hurry = asyncio.create_task(self._server.stop(None))
        self._closing.set()
