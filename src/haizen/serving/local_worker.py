"""The front's end of a worker process on this machine."""

import asyncio
import contextlib
import functools
import os
import socket
import subprocess
from collections.abc import Callable, Sequence
from typing import Any, cast

import msgspec

from haizen.core.errors import SetupError
from haizen.core.messages import Result
from haizen.core.predictor import Description, Launch
from haizen.host.cpu import ticks_used_by
from haizen.host.lifetime import describe_exit, python_command
from haizen.host.memory import HUGE_PAGES
from haizen.serving.queue import Job
from haizen.serving.replica import OnResults
from haizen.worker import framing

# A worker that neither reports nor uses the CPU for this long is stopped or deadlocked.
_FROZEN_SECONDS = 3.0
_SEND_BUFFER_BYTES = 4 << 20  # The kernel may grant less.
# NumPy's BLAS would start a thread for each core, and no task needs them.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1"} | HUGE_PAGES


class _Channel(asyncio.Protocol):
    def __init__(self, on_message: Callable[[Any], None]) -> None:
        self._on_message = on_message
        self._buffer = bytearray()
        self.transport: asyncio.Transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        for message in framing.take_frames(self._buffer):
            self._on_message(message)

    def send(self, message: Any) -> None:
        if not self.transport.is_closing():  # If the worker is gone, `ended` is about to say so.
            self.transport.writelines(framing.frame_parts(message))


class LocalWorker:
    def __init__(self, launch: Launch, hang_timeout: float) -> None:
        self._launch, self._hang_timeout = launch, hang_timeout
        self._process: asyncio.subprocess.Process | None = None
        self._channels: list[_Channel] = []  # One for each lane, then the control channel.
        self._idle = list(range(launch.lanes))
        self._running: dict[int, tuple[int, Sequence[Job]]] = {}  # By lane: the batch's number and jobs.
        self._batches = 0
        self._missed_heartbeats = 0
        self._killed_because = ""
        self.free_lanes = launch.lanes

    async def start(self, on_results: OnResults) -> Description:
        self._on_results = on_results
        self._loaded: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        process = await self._spawn()
        self._channels[-1].send((self._launch.loader, self._launch.arguments))
        exited: asyncio.Future[Any] = asyncio.ensure_future(process.wait())
        try:
            await asyncio.wait([self._loaded, exited], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait([self._loaded], timeout=0.1)  # Its last words may still be in the socket.
        finally:
            exited.cancel()
        if not self._loaded.done():
            raise SetupError(f"its worker {describe_exit(await process.wait())} while loading")
        kind, content = self._loaded.result()
        if kind == framing.FAILED:
            raise SetupError(content)
        return msgspec.json.decode(content, type=Description)

    async def _spawn(self) -> asyncio.subprocess.Process:
        handlers: list[Callable[[Any], None]] = [
            functools.partial(self._on_lane, lane) for lane in range(self._launch.lanes)
        ]
        handlers.append(self._on_control)
        with contextlib.ExitStack() as their_ends:
            descriptors = []
            for handler in handlers:
                ours, theirs = socket.socketpair()
                ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
                descriptors.append(their_ends.enter_context(theirs).fileno())
                _, channel = await asyncio.get_running_loop().create_unix_connection(
                    functools.partial(_Channel, handler), sock=ours
                )
                self._channels.append(channel)
            self._process = await asyncio.create_subprocess_exec(
                *python_command("haizen.worker", *map(str, descriptors)),
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=_ENVIRONMENT | dict(os.environ),
                start_new_session=True,  # Ctrl-C is for the front, which lets work in flight finish.
            )
        return self._process

    def run(self, jobs: Sequence[Job], alone: bool) -> None:
        lane = self._idle.pop()
        self.free_lanes -= 1
        self._batches += 1
        self._running[lane] = self._batches, jobs
        recall = self._recall
        for job in jobs:
            job.recall = recall
        self._channels[lane].send((self._batches, alone, [tuple(job.request) for job in jobs]))

    def running(self) -> list[Sequence[Job]]:
        return [jobs for _, jobs in self._running.values()]

    def _recall(self, job: Job) -> None:
        for lane, (batch, jobs) in self._running.items():
            if job in jobs:
                self._channels[-1].send((lane, batch, jobs.index(job)))

    def _on_lane(self, lane: int, results: list[tuple[Any, ...]]) -> None:
        _, jobs = self._running.pop(lane)
        self._idle.append(lane)
        self.free_lanes += 1
        self._on_results(self, jobs, list(map(Result._make, results)))

    def _on_control(self, message: tuple[str, Any]) -> None:
        if message[0] != framing.HEARTBEAT:
            self._loaded.set_result(message)
            return
        self._missed_heartbeats = 0
        if message[1] > self._hang_timeout:
            self._kill(f"made no progress for {self._hang_timeout:g} s (--hang-timeout)")

    async def ended(self) -> str:
        assert self._process
        watchdog = asyncio.create_task(self._watch(self._process.pid))
        try:
            code = await self._process.wait()
        finally:
            watchdog.cancel()
        self._close_channels()
        return self._killed_because or describe_exit(code)

    async def _watch(self, pid: int) -> None:
        """Counts our own ticks, not the clock, so that a paused front or machine blames no worker."""
        idle_ticks, used_before = 0, None
        while True:
            await asyncio.sleep(framing.HEARTBEAT_SECONDS)
            self._missed_heartbeats += 1
            used = ticks_used_by(pid) if self._missed_heartbeats > 1 else None
            idle_ticks = idle_ticks + 1 if used is not None and used == used_before else 0
            used_before = used
            if idle_ticks * framing.HEARTBEAT_SECONDS >= _FROZEN_SECONDS:
                self._kill("froze")
            elif (self._missed_heartbeats - 2) * framing.HEARTBEAT_SECONDS > self._hang_timeout:
                self._kill(f"did not respond for {self._hang_timeout:g} s (--hang-timeout)")

    def _kill(self, reason: str) -> None:
        if self._process and self._process.returncode is None:
            self._killed_because = self._killed_because or reason
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()

    def _close_channels(self) -> None:
        for channel in self._channels:
            channel.transport.abort()

    async def stop(self) -> None:
        self._kill("was stopped")
        self._close_channels()
        if self._process:
            await self._process.wait()
