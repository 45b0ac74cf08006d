"""One gRPC port."""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

import grpc

from haizen.core.errors import SetupError
from haizen.core.settings import UPLOAD_STALL_SECONDS, Limits
from haizen.server.telemetry.observer import observer
from haizen.server.transport.connection_limiter import CONNECTION_LIMITER
from haizen.server.transport.grpc.arrivals import Arrivals
from haizen.server.transport.grpc.observed import GrpcObserved
from haizen.server.transport.grpc.wrapping import WrappedService
from haizen.server.transport.idle_reaper import UNSEEN
from haizen.server.transport.listener import Address, bind

_UNTIL_CLOSED_AGAIN = 1e8  # Seconds.


class _Counted(WrappedService):
    """Reads each message within the budget, and tells the connections that wait for an answer from idle ones.

    Every method becomes one that takes a stream, since gRPC reads any other's message before it calls us.
    """

    def __init__(self, service: Any, arrivals: Arrivals) -> None:
        super().__init__(service)
        self._arrivals = arrivals

    def _wrapped(self, handler: Any, method: str) -> Any:
        read, parse = self._arrivals.read, handler.request_deserializer or bytes

        async def the_request(context: Any) -> Any:
            if (message := await read(context)) is grpc.aio.EOF:
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the call has no message")
            return parse(message)

        async def requests(context: Any) -> AsyncIterator[Any]:
            while (message := await read(context)) is not grpc.aio.EOF:
                yield parse(message)

        async def reply(_: object, context: Any) -> Any:
            request = await the_request(context)
            with UNSEEN.answering(context):
                return await handler.unary_unary(request, context)

        async def replies(_: object, context: Any) -> None:
            given = requests(context) if handler.request_streaming else await the_request(context)
            answering = (handler.stream_stream or handler.unary_stream)(given, context)
            if not inspect.isasyncgen(answering):  # It writes its own replies.
                await answering
                return
            async with contextlib.aclosing(answering):
                async for each in answering:
                    await context.write(each)

        if handler.unary_unary:
            return grpc.stream_unary_rpc_method_handler(reply, None, handler.response_serializer)
        return grpc.stream_stream_rpc_method_handler(replies, None, handler.response_serializer)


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
        self._arrivals = Arrivals(max_bytes, budget)
        if not is_private and (watching := observer()):
            services = [GrpcObserved(each, watching) for each in services]
        services = services if is_private else [_Counted(each, self._arrivals) for each in services]
        self._closing, self._is_private = closing or asyncio.Event(), is_private
        CONNECTION_LIMITER.allow_many()
        options = [
            ("grpc.max_receive_message_length", max_bytes),
            ("grpc.so_reuseport", 0),
            # gRPC otherwise cancels calls at random once 1,000 wait to be taken. Its hard limit is this.
            ("grpc.server.max_pending_requests", 3000),
            ("grpc.server_handshake_timeout_ms", int(UPLOAD_STALL_SECONDS * 1000)),
            ("grpc.max_allowed_incoming_connections", CONNECTION_LIMITER.high_descriptor),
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
        with contextlib.ExitStack() as watches:
            if not self._is_private:
                watches.enter_context(UNSEEN.watching(self.port))
                watches.enter_context(self._arrivals.watching(self.port))
            await self._closing.wait()
        await self._server.stop(_UNTIL_CLOSED_AGAIN)

    def close(self) -> None:
        if self._closing.is_set():
            self._hurry = asyncio.create_task(self._server.stop(None))
        self._closing.set()
