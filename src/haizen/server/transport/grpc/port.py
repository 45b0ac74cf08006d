"""One gRPC port."""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

import grpc

from haizen.core.errors import SetupError
from haizen.core.settings import Limits
from haizen.server.telemetry.observer import observer
from haizen.server.transport.connection_limiter import CONNECTION_LIMITER
from haizen.server.transport.grpc.arrivals import Arrivals
from haizen.server.transport.grpc.observed import GrpcObserved
from haizen.server.transport.grpc.wrapping import WrappedService
from haizen.server.transport.listener import Address, bind

_WATCH = "/grpc.health.v1.Health/Watch"
# A graceful stop waits this many seconds, which in effect means until a second `close`.
_UNTIL_CLOSED_AGAIN = 1e8
# gRPC refuses new connections when a port is full, so if few connections fit, an idle one is closed sooner.
# Its client reconnects by itself for the next call.
_HANDSHAKE_MS, _IDLE_MS, _IDLE_MS_IF_FEW, _FEW_CONNECTIONS = 5_000, 75_000, 10_000, 10_000
_PING_MS = 60_000  # Pings end the calls of a client that has vanished.
_SHARE_OF_DESCRIPTORS = 1 / 3  # TorchServe has two gRPC ports, and HTTP needs its share too.


class _Counted(WrappedService):
    """Reads each message within the budget for arriving bytes.

    Every method is registered as one that takes a stream, because for any other kind gRPC reads the whole
    message before it calls the handler.
    """

    def __init__(self, service: Any, arrivals: Arrivals) -> None:
        super().__init__(service)
        self._arrivals = arrivals

    def _wrapped(self, handler: Any, method: str) -> Any:
        wait_for, parse = self._arrivals.wait_for, handler.request_deserializer or bytes

        async def the_request(context: Any) -> Any:
            if (message := await wait_for(context.read(), context)) is grpc.aio.EOF:
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the call has no message")
            return parse(message)

        async def requests(context: Any) -> AsyncIterator[Any]:
            while (message := await wait_for(context.read(), context)) is not grpc.aio.EOF:
                yield parse(message)

        async def reply(_: object, context: Any) -> Any:
            return await handler.unary_unary(await the_request(context), context)

        async def replies(_: object, context: Any) -> None:
            given = requests(context) if handler.request_streaming else await the_request(context)
            answering = (handler.stream_stream or handler.unary_stream)(given, context)
            if not inspect.isasyncgen(answering):  # This handler writes its own replies.
                await answering
                return
            async with contextlib.aclosing(answering):
                async for each in answering:
                    await context.write(each)

        async def watch(_: object, context: Any) -> None:
            """A watch of the server's health lasts until its client leaves."""
            await wait_for(replies(_, context), context, is_a_read=False)

        if handler.unary_unary:
            return grpc.stream_unary_rpc_method_handler(reply, None, handler.response_serializer)
        return grpc.stream_stream_rpc_method_handler(
            watch if method == _WATCH else replies, None, handler.response_serializer
        )


class GrpcPort:
    def __init__(
        self,
        where: Address,
        services: Sequence[Any],
        max_bytes: int,
        closing: asyncio.Event | None = None,
        is_private: bool = False,
        budget: int = Limits.queue_bytes,
    ) -> None:
        """`services` are gRPC's generic handlers. `closing` is set when the port starts to close.

        `budget` is for all the messages and HTTP bodies that are still arriving.
        """
        CONNECTION_LIMITER.allow_many()
        max_connections = int(CONNECTION_LIMITER.high_descriptor * _SHARE_OF_DESCRIPTORS)
        self._arrivals = Arrivals(max_bytes, budget, max_waiting=max_connections // 2)
        if not is_private and (watching := observer()):
            services = [GrpcObserved(each, watching) for each in services]
        services = services if is_private else [_Counted(each, self._arrivals) for each in services]
        self._closing, self._is_private = closing or asyncio.Event(), is_private
        options = [
            ("grpc.max_receive_message_length", max_bytes),
            ("grpc.so_reuseport", 0),
            # By default gRPC cancels calls at random once 1,000 are pending. This value is its hard limit.
            ("grpc.server.max_pending_requests", 3000),
        ]
        if not is_private:
            options += [
                ("grpc.max_allowed_incoming_connections", max_connections),
                ("grpc.server_handshake_timeout_ms", _HANDSHAKE_MS),
                (
                    "grpc.max_connection_idle_ms",
                    _IDLE_MS_IF_FEW if max_connections < _FEW_CONNECTIONS else _IDLE_MS,
                ),
                ("grpc.keepalive_time_ms", _PING_MS),
            ]
        self._server = grpc.aio.server(handlers=services, options=options)
        bind(where).close()  # A trial bind gives a clear error, since gRPC does not say why it cannot listen.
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
        with contextlib.nullcontext() if self._is_private else self._arrivals.watching(self.port):
            await self._closing.wait()
        await self._server.stop(_UNTIL_CLOSED_AGAIN)

    def close(self) -> None:
        if self._closing.is_set():
            self._hurry = asyncio.create_task(self._server.stop(None))
        self._closing.set()
