"""The Ray actor that reserves one replica's resources on a node, and accepts its front's connections."""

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
from haizen.deploy.ray.node_agent import NodeAgent

_GREETING_SECONDS = 10
_MAX_STRANGERS = 256  # This limits the connections that have not yet sent the secret.


class ReplicaActor:
    def __init__(self, version: str, resources: Mapping[str, float]) -> None:
        self._node_agent: NodeAgent | None = None
        self._setup, self._secret = ActorSetup(version, resources, self._pass_on), secrets.token_bytes(32)
        host = self._setup.host
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family, backlog=_MAX_STRANGERS)
        self._listener.setblocking(False)
        node = ray.get_runtime_context().get_node_id()
        self._actor = messages.ActorAddress(host, self._listener.getsockname()[1], self._secret, node)
        self._unauthenticated: dict[asyncio.Task[None], None] = {}  # An ordered set.
        self._setup.run(self._open())

    def address_with(self, artifact: str) -> bytes | None:
        """Returns this actor's address as JSON, or None until the node has the artifact's files."""
        return msgspec.json.encode(self._actor) if is_on_this_node(artifact) else None

    def take(self, artifact: str, chunks: Sequence[Any]) -> None:
        put_on_this_node(artifact, map(ray.get, chunks))

    def vacate(self) -> None:
        if self._node_agent:
            self._setup.run(self._node_agent.leave())

    async def _open(self) -> None:
        self._accepting = asyncio.create_task(self._accept())

    def _pass_on(self, line: str) -> None:
        if self._node_agent:
            self._node_agent.print(line)

    async def _accept(self) -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError:
                await asyncio.sleep(0.1)
                continue
            if len(self._unauthenticated) >= _MAX_STRANGERS:
                next(iter(self._unauthenticated)).cancel()
            task = asyncio.create_task(self._greet(connection))
            self._unauthenticated[task] = None
            task.add_done_callback(self._unauthenticated.pop)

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
            if number == messages.CONTROL_CONNECTION:
                self._node_agent = NodeAgent(name, connection, after=self._node_agent)
            elif not (self._node_agent and self._node_agent.takes(name, number, connection)):
                return
            refusal.pop_all()


async def _exactly(connection: socket.socket, size: int) -> bytes:
    """Reads exactly `size` bytes, since anything after them is for the worker."""
    received = b""
    while len(received) < size:
        if not (piece := await asyncio.get_running_loop().sock_recv(connection, size - len(received))):
            raise ConnectionError
        received += piece
    return received
