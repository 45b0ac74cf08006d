"""Accepts TLS connections so that the connection limiter sees each from its first moment.

`create_server` shows a connection only after its handshake, so silent clients could take every descriptor.
"""

import asyncio
import contextlib
import socket
import ssl
import time
from collections.abc import Callable

from haizen.core.errors import SetupError
from haizen.core.settings import UPLOAD_STALL_SECONDS
from haizen.server.transport.connection_limiter import CONNECTION_LIMITER

_RETRY_SECONDS = 0.05

Factory = Callable[[], asyncio.Protocol]


def tls_context(certificate: str, key: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key)
    except OSError as error:
        raise SetupError(f"cannot use the certificate {certificate} and the key {key}: {error}") from error
    return context


class TlsServer:
    def __init__(self, factory: Factory, listening: socket.socket, context: ssl.SSLContext) -> None:
        self._factory, self._context = factory, context
        self._handshakes: set[asyncio.Task[None]] = set()
        listening.setblocking(False)
        self._accepting = asyncio.create_task(self._accept(listening))
        self._accepting.add_done_callback(lambda _: listening.close())

    def close(self) -> None:
        """Stops accepting. Connections that have finished their handshakes stay open."""
        for task in (self._accepting, *self._handshakes):
            task.cancel()

    async def _accept(self, listening: socket.socket) -> None:
        while True:
            try:
                accepted, _ = await asyncio.get_running_loop().sock_accept(listening)
            except OSError:  # No descriptor is free, or the client has left already.
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                self._handshakes.add(task := asyncio.create_task(self._shake_hands(accepted)))
                task.add_done_callback(self._handshakes.discard)

    async def _shake_hands(self, accepted: socket.socket) -> None:
        if not CONNECTION_LIMITER.has_room_for(descriptor := accepted.fileno()):
            accepted.close()
            return
        clients = CONNECTION_LIMITER.clients
        clients[descriptor] = handshake = _Handshake()
        try:
            with contextlib.suppress(OSError):  # The loop closes the socket if the handshake fails.
                await asyncio.get_running_loop().connect_accepted_socket(
                    self._factory, accepted, ssl=self._context, ssl_handshake_timeout=UPLOAD_STALL_SECONDS
                )
        finally:
            if clients.get(descriptor) is handshake:
                del clients[descriptor]


class _Handshake:
    """Presents the current task's TLS handshake to the connection limiter as a client."""

    def __init__(self) -> None:
        self._task, self._began = asyncio.current_task(), time.monotonic()

    def seconds_behind(self) -> float | None:
        return time.monotonic() - self._began

    def uploaded_bytes(self) -> int:
        return 0

    def unread_bytes(self) -> int:
        return 0

    def drop(self) -> None:
        if self._task:
            self._task.cancel()
