"""Runs one worker on a Ray node for as long as the front stays connected."""

import asyncio
import dataclasses
import socket
from collections.abc import Callable
from typing import Any

import msgspec

from haizen.app.build import LocalPlacement
from haizen.core.predictor import Launch
from haizen.core.settings import Limits, Scaling
from haizen.deploy.ray import messages
from haizen.deploy.ray.artifacts import move_into
from haizen.host.child import explain
from haizen.server.scheduler.channels import Channel, Output
from haizen.server.scheduler.config import ServerConfig
from haizen.server.scheduler.deployment import Deployment
from haizen.server.scheduler.local_process import LocalProcess
from haizen.server.scheduler.server import STEP_MARK, OnReport, Server

_FRONT_IS_GONE_MS = 20_000


class _Preparing(Server):
    """A server that starts all that a model needs, such as a pipeline's separate steps, but not the model's
    own worker. It only records how to launch that one.
    """

    def __init__(self, wanted: messages.WorkerConfig, on_line: Callable[[str, str], None]) -> None:
        # The memory limit applies to the front's machine, and not to this node.
        limits = dataclasses.replace(wanted.limits, memory_bytes=None)
        config = ServerConfig(limits, wanted.autotune, wanted.environment, wanted.niceness, on_line=on_line)
        super().__init__(config, LocalPlacement())
        self._hosted = self.detached(wanted.name)
        self._launch: Launch

    async def launch_of(self, worker_config: messages.WorkerConfig) -> tuple[Launch, Limits]:
        await self.start(move_into(worker_config.model, worker_config.name), self._hosted, None)
        return self._launch, self._hosted.limits

    async def start_workers(
        self,
        deployment: Deployment,
        launch: Launch,
        scaling: Scaling | None,
        on_report: OnReport | None = None,
    ) -> None:
        if deployment is self._hosted:
            self._launch = self.with_its_autotune(deployment, self.fitted(deployment, launch))
        else:
            await super().start_workers(deployment, launch, scaling, on_report)


class _Relay(Output):
    """Forwards a worker's raw output. The front splits it into lines, since it knows the request marks."""

    def __init__(self, line: Channel) -> None:
        super().__init__(lambda *_: None)
        self._control = line

    def data_received(self, data: bytes) -> None:
        self._control.send((messages.PRINTED, data))


class NodeAgent:
    def __init__(self, name: bytes, connection: socket.socket, after: "NodeAgent | None") -> None:
        self._name = name
        self._sockets: dict[int, socket.socket] = {}
        self._awaited, self._has_them_all = 0, asyncio.Event()
        self._process: LocalProcess | None = None
        self._control: Channel | None = None
        self._life = asyncio.create_task(self._live(connection, after))

    def takes(self, name: bytes, number: int, connection: socket.socket) -> bool:
        if name != self._name or number >= self._awaited or number in self._sockets:
            return False
        self._sockets[number] = connection
        if len(self._sockets) == self._awaited:
            self._has_them_all.set()
        return True

    def print(self, line: str) -> None:
        self._send(messages.PRINTED, f"{line}\n".encode(errors="backslashreplace"))

    async def leave(self) -> None:
        if self._control:
            self._control.transport.abort()
        await asyncio.wait([self._life])

    def _send(self, kind: str, content: Any) -> None:
        if self._control:
            self._control.send((kind, content))

    async def _live(self, connection: socket.socket, earlier: "NodeAgent | None") -> None:
        # With this option, unacknowledged heartbeats close the connection to a front that has vanished.
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _FRONT_IS_GONE_MS)
        loop = asyncio.get_running_loop()
        asked: asyncio.Future[bytes] = loop.create_future()
        _, line = await loop.create_connection(lambda: Channel(asked.set_result), sock=connection)
        self._control = line
        pulsing, hosting = asyncio.create_task(self._pulse()), asyncio.create_task(self._host(asked, earlier))
        del earlier
        # Closing the connection tells the front, however the task ended.
        hosting.add_done_callback(lambda _: line.transport.close())
        await line.closed.wait()
        pulsing.cancel()
        hosting.cancel()
        await asyncio.wait([hosting])

    async def _pulse(self) -> None:
        while True:
            process = self._process
            self._send(
                messages.PULSE, (process.ticks_used(), process.is_stopped()) if process else (None, False)
            )
            await asyncio.sleep(messages.PULSE_SECONDS)

    async def _host(self, asked: "asyncio.Future[bytes]", earlier: "NodeAgent | None") -> None:
        if earlier:
            await asyncio.shield(earlier.leave())
            earlier = None  # This reference would otherwise keep every earlier agent in memory.
        worker_config = msgspec.msgpack.decode(await asked, type=messages.WorkerConfig)
        server = _Preparing(
            worker_config, lambda name, line: self.print(f"[{name.partition(STEP_MARK)[2] or name}] {line}")
        )
        try:
            ending = (
                messages.EXITED,
                await self._run_the_worker(*await server.launch_of(worker_config), worker_config.niceness),
            )
        except Exception as error:
            ending = messages.FAILED, server.scratch.renamed(explain(error), worker_config.name)
        finally:
            for each in self._sockets.values():
                each.close()
            await asyncio.shield(self._end(server))
        self._send(*ending)

    async def _run_the_worker(self, launch: Launch, limits: Limits, niceness: int) -> str:
        assert self._control
        self._awaited = launch.sockets
        self._send(
            messages.PREPARED,
            (
                vars(launch) | {"autotune": msgspec.structs.asdict(launch.autotune)},
                dataclasses.asdict(limits),
            ),
        )
        await self._has_them_all.wait()
        sockets = [self._sockets[number] for number in range(self._awaited)]
        for each in sockets:
            each.setblocking(True)
        self._process = LocalProcess(launch, limits, niceness)
        await self._process.spawn_on(sockets, _Relay(self._control))
        for each in sockets:
            each.close()
        return await self._process.exited()

    async def _end(self, server: Server) -> None:
        if self._process:
            self._process.kill()
            await self._process.close()
        await server.stop()
