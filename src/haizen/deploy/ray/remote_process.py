"""A worker's process on another machine, as its front sees it."""

import asyncio
import contextlib
import secrets
import socket
from collections.abc import Callable
from typing import Any

import msgspec

from haizen.core.errors import SetupError
from haizen.core.model_spec import Autotune
from haizen.core.predictor import Launch
from haizen.core.settings import Limits
from haizen.deploy.ray import messages
from haizen.deploy.ray.replica_actors import ReplicaActors
from haizen.server.scheduler.channels import Channel, Output
from haizen.server.scheduler.worker import Spawned

_SILENT_SECONDS = 3.0
_CONNECT_SECONDS = 5.0
_KEEP_ALIVE_SECONDS = 30


class RemoteProcess:
    pid: int | None = None

    def __init__(
        self,
        actors: ReplicaActors,
        worker_config: messages.WorkerConfig,
        on_spawned: Callable[[Spawned, str], None],
    ) -> None:
        """`on_spawned` gets the started worker and the address of its node."""
        self._actors, self._worker_config, self._on_spawned = actors, worker_config, on_spawned
        loop, self._name = asyncio.get_running_loop(), secrets.token_bytes(16)
        self._prepared: asyncio.Future[Any] = loop.create_future()
        self._cause: asyncio.Future[str] = loop.create_future()  # Its result says why the worker ended.
        self._number: int | None = None
        self._control: Channel | None = None
        self._watchdog: asyncio.Task[None] | None = None
        self._pulse: tuple[int | None, bool] = None, False
        self._missed_pulses = 0
        self._is_replaced = False

    async def spawn(self, output: Output) -> Spawned:
        self._output = output
        self._number, self._actor = await self._actors.take()
        with contextlib.ExitStack() as opened:
            loop, connection = (
                asyncio.get_running_loop(),
                await self._connect(messages.CONTROL_CONNECTION, opened),
            )
            _, self._control = await loop.create_connection(lambda: Channel(self._take), sock=connection)
            opened.pop_all()
            self._control.send(msgspec.msgpack.encode(self._worker_config))
            self._watchdog = asyncio.create_task(self._watch(self._control))
            await asyncio.wait([self._prepared, self._cause], return_when=asyncio.FIRST_COMPLETED)
            if self._cause.done():
                raise SetupError(f"its worker {self._cause.result()}")
            launch, limits = self._prepared.result()
            launch = Launch(**launch | {"autotune": Autotune(**launch["autotune"])})
            sockets = [await self._connect(number, opened) for number in range(launch.sockets)]
            opened.pop_all()
        self._on_spawned(spawned := Spawned(launch, Limits(**limits), sockets), self._actor.host)
        return spawned

    async def _connect(self, number: int, opened: contextlib.ExitStack) -> socket.socket:
        actor, loop = self._actor, asyncio.get_running_loop()
        connection = opened.enter_context(
            socket.socket(socket.AF_INET6 if ":" in actor.host else socket.AF_INET)
        )
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Firewalls drop idle connections, so a lane needs keep-alives.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_KEEPIDLE"):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEP_ALIVE_SECONDS)
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                await loop.sock_connect(connection, (actor.host, actor.port))
                await loop.sock_sendall(connection, messages.GREETING.pack(actor.secret, self._name, number))
        except OSError as error:
            raise SetupError(
                f"cannot reach port {actor.port} of the node {actor.host}: {error.strerror or 'no answer'}; "
                "a front must reach every port of the nodes"
            ) from None
        return connection

    def _take(self, message: tuple[str, Any]) -> None:
        (kind, content), self._missed_pulses = message, 0
        if kind == messages.PULSE:
            self._pulse = content
        elif kind == messages.PRINTED:
            self._output.data_received(content)
        elif kind == messages.PREPARED:
            self._prepared.set_result(content)
        elif kind == messages.FAILED:
            self._end(f"failed on {self._actor.host}: {content}")
        else:
            self._end(f"{content} on {self._actor.host}")

    async def _watch(self, line: Channel) -> None:
        """Detects a lost node. It counts its own wake-ups, so a paused front does not blame the node."""
        while self._missed_pulses * messages.PULSE_SECONDS < _SILENT_SECONDS:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(messages.PULSE_SECONDS):
                    await line.closed.wait()
                self._end(f"was lost with its Ray actor on {self._actor.host}")
                return
            self._missed_pulses += 1
        self._end(f"was lost, since its node {self._actor.host} was silent for {_SILENT_SECONDS:g} s")

    def _end(self, cause: str) -> None:
        if not self._cause.done():
            self._cause.set_result(cause)

    async def exited(self) -> str:
        cause = await asyncio.shield(self._cause)
        # Only a worker that is still wanted is awaited here, so it will be replaced.
        self._is_replaced = True
        return cause

    def ticks_used(self) -> int | None:
        return None if self._missed_pulses > 1 else self._pulse[0]

    def is_stopped(self) -> bool:
        return self._pulse[1]

    def kill(self) -> None:
        self._end("was stopped")
        if self._control:
            self._control.transport.abort()

    async def close(self) -> None:
        if self._watchdog:
            self._watchdog.cancel()
            self._output.connection_lost(None)
        if self._number is not None:
            (self._actors.keep_vacant if self._is_replaced else self._actors.give_up)(self._number)
