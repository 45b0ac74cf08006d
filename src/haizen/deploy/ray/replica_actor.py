"""The Ray actor that holds one replica's place on a node, and lets its front in."""

import asyncio
import contextlib
import hmac
import secrets
import socket
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import ray

from haizen.deploy.ray import messages
from haizen.deploy.ray.actor_setup import ActorSetup
from haizen.deploy.ray.artifacts import is_on_this_node, put_on_this_node
from haizen.deploy.ray.node_agent import Lodger

_GREETING_SECONDS = 10
_MAX_STRANGERS = 256  # Connections that have not yet shown the secret.


class SeatActor:
    def __init__(self, version: str, resources: Mapping[str, float]) -> None:
        self._lodger: Lodger | None = None
        self._setup, self._secret = ActorSetup(version, resources, self._pass_on), secrets.token_bytes(32)
        host = self._setup.host
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family, backlog=_MAX_STRANGERS)
        self._listener.setblocking(False)
        node = ray.get_runtime_context().get_node_id()
        self._seat = messages.Seat(host, self._listener.getsockname()[1], self._secret, node)
        self._strangers: dict[asyncio.Task[None], None] = {}  # An ordered set.
        self._setup.run(self._open())

    def seat_with(self, parcel: str) -> bytes | None:
        """None until this node has those files."""
        return msgspec.json.encode(self._seat) if is_on_this_node(parcel) else None

    def take(self, parcel: str, chunks: Sequence[Any]) -> None:
        put_on_this_node(parcel, map(ray.get, chunks))

    def vacate(self) -> None:
        if self._lodger:
            self._setup.run(self._lodger.leave())

    async def _open(self) -> None:
        self._accepting = asyncio.create_task(self._accept())

    def _pass_on(self, line: str) -> None:
        if self._lodger:
            self._lodger.print(line)

    async def _accept(self) -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError:
                await asyncio.sleep(0.1)
                continue
            if len(self._strangers) >= _MAX_STRANGERS:
                next(iter(self._strangers)).cancel()
            task = asyncio.create_task(self._greet(connection))
            self._strangers[task] = None
            task.add_done_callback(self._strangers.pop)

    async def _greet(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError), contextlib.ExitStack() as refusal:
            refusal.enter_context(connection)
            async with asyncio.timeout(_GREETING_SECONDS):
                secret, name, number = messages.GREETING.unpack(
                    await _exactly(connection, messages.GREETING.size)
                )
            if not hmac.compare_digest(secret, self._secret):
                return
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if number == messages.THE_LINE:
                self._lodger = Lodger(name, connection, after=self._lodger)
            elif not (self._lodger and self._lodger.takes(name, number, connection)):
                return
            refusal.pop_all()


async def _exactly(connection: socket.socket, size: int) -> bytes:
    """And no more, since the rest is for the worker."""
    received = b""
    while len(received) < size:
        if not (piece := await asyncio.get_running_loop().sock_recv(connection, size - len(received))):
            raise ConnectionError
        received += piece
    return received
