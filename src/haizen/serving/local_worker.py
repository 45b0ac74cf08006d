"""The front's end of a worker process on this machine."""

import asyncio
import contextlib
import functools
import math
import os
import socket
import subprocess
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from haizen.core.drift import Drift
from haizen.core.errors import SetupError
from haizen.core.messages import Result
from haizen.core.predictor import Description, Launch
from haizen.core.settings import Limits
from haizen.host.cpu import is_stopped, ticks_used_by
from haizen.host.lifetime import be_nice, describe_exit, kill_group, python_command
from haizen.host.memory import HUGE_PAGES
from haizen.serving.channels import Channel, OnLine, Output
from haizen.serving.queue import Job
from haizen.serving.replica import Receiver
from haizen.worker import framing

# A worker that neither reports nor uses the CPU for this long is stopped or deadlocked.
_FROZEN_SECONDS = 3.0
_LAST_WORDS_SECONDS = 0.5
_SEND_BUFFER_BYTES = 4 << 20  # The kernel may grant less.
# NumPy's BLAS would start a thread for each core, and no task needs them.
_FOR_BUNDLES = {"OPENBLAS_NUM_THREADS": "1"} | HUGE_PAGES


class LocalWorker:
    def __init__(
        self,
        launch: Launch,
        limits: Limits,
        on_line: OnLine,
        on_report: Callable[[Any], None],
        niceness: int,
    ) -> None:
        self._launch, self._limits, self._niceness = launch, limits, niceness
        self._output, self._on_report = Output(on_line), on_report
        self._process: asyncio.subprocess.Process | None = None
        self._output_pipe: asyncio.BaseTransport | None = None
        self._channels: list[Channel] = []  # One for each lane, then the control channel.
        self._idle: list[int] = []
        self._running: dict[int, tuple[int, Sequence[Job]]] = {}  # By lane: the batch's number and jobs.
        self._missed_heartbeats = 0
        self._killed_because = ""
        self.description: Description
        self.free_lanes = self.batches_given = 0
        self.drift: Drift = {}
        self.has_hung = False

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    async def start(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._loaded: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        process = await self._spawn()
        launch = self._launch
        learning, mark = vars(launch.learning), self._output.mark
        self._channels[-1].send((launch.loader, launch.arguments, learning, launch.is_user_code, mark))
        kind, content = await self._outcome_of_loading(process)
        if kind == framing.FAILED:
            raise SetupError(content)
        self.description = msgspec.json.decode(content, type=Description)
        self._idle = list(range(self._launch.lanes))[: self.description.lanes][::-1]
        self.free_lanes = len(self._idle)
        for unused in self._channels[self.free_lanes : -1]:
            unused.transport.abort()

    async def _outcome_of_loading(self, process: asyncio.subprocess.Process) -> Any:
        exited: asyncio.Future[Any] = asyncio.ensure_future(process.wait())
        limit = self._limits.load_timeout
        try:
            await asyncio.wait(
                [self._loaded, exited],
                timeout=limit if limit < math.inf else None,
                return_when=asyncio.FIRST_COMPLETED,
            )
            await asyncio.wait([self._loaded], timeout=0.1)  # Its last words may still be in the socket.
        finally:
            exited.cancel()
        if self._loaded.done():
            return self._loaded.result()
        if process.returncode is None:
            raise SetupError(f"its worker did not load within {limit:g} s")
        raise SetupError(
            f"its worker {self._killed_because or describe_exit(process.returncode)} while loading"
        )

    async def _spawn(self) -> asyncio.subprocess.Process:
        loop = asyncio.get_running_loop()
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
                _, channel = await loop.create_unix_connection(functools.partial(Channel, handler), sock=ours)
                self._channels.append(channel)
            reading, writing = os.pipe()
            their_ends.callback(os.close, writing)
            self._output_pipe, _ = await loop.connect_read_pipe(
                lambda: self._output, os.fdopen(reading, "rb", 0)
            )
            self._process = await asyncio.create_subprocess_exec(
                *python_command("haizen.worker", *map(str, descriptors)),
                stdin=subprocess.DEVNULL,
                stdout=writing,
                stderr=writing,
                pass_fds=descriptors,
                env=_environment(self._launch),
                start_new_session=True,  # Ctrl-C is for the front, which lets work in flight finish.
            )
        be_nice(self._process.pid, self._niceness)
        return self._process

    def run(self, jobs: Sequence[Job], alone: bool) -> None:
        lane = self._idle.pop()
        self.free_lanes -= 1
        self.batches_given += 1
        self._running[lane] = self.batches_given, jobs
        batch: tuple[Any, ...] = self.batches_given, alone, [tuple(job.request) for job in jobs]
        recall, is_followed = self._recall, False
        for job in jobs:
            job.recall = recall
            if job.leg:
                is_followed = True
        if is_followed:
            batch += ([job.leg and job.leg.note() for job in jobs],)
        self._channels[lane].send(batch)

    def running(self) -> list[Sequence[Job]]:
        return [jobs for _, jobs in self._running.values()]

    def _recall(self, job: Job) -> None:
        for lane, (batch, jobs) in self._running.items():
            if job in jobs:
                self._channels[-1].send((lane, batch, jobs.index(job)))

    def _on_lane(self, lane: int, message: Any) -> None:
        if type(message) is tuple:
            position, piece = message
            job = self._running[lane][1][position]
            self._receiver.on_piece(job, Result(*piece), self._channels[lane].hold)
            return
        if type(message) is dict:
            for position, job in enumerate(self._running[lane][1]):
                if job.leg and not job.is_over:
                    job.leg.on_findings(message, position, self.description.build)
            return
        _, jobs = self._running.pop(lane)
        self._idle.append(lane)
        self.free_lanes += 1
        self._receiver.on_results(self, jobs, [Result(*result) for result in message])

    def _on_control(self, message: tuple[str, Any]) -> None:
        if message[0] == framing.REPORT:
            self._on_report(message[1])
        elif message[0] == framing.CHANGED:
            self.description = msgspec.json.decode(message[1], type=Description)
            self._receiver.on_described(self)
        elif message[0] != framing.HEARTBEAT:
            self._loaded.set_result(message)
        else:
            self._missed_heartbeats = 0
            stalled, stage_seconds, self.drift = message[1]
            self._receiver.on_stages(self, stage_seconds)
            if stalled > self._limits.hang_timeout:
                self._kill_as_hung("made no progress")

    async def ended(self) -> str:
        assert self._process
        watchdog = asyncio.create_task(self._watch(self._process.pid))
        try:
            code = await self._process.wait()
        finally:
            watchdog.cancel()
        return self._killed_because or describe_exit(code)

    async def _watch(self, pid: int) -> None:
        """Counts our own ticks, not the clock, so that a paused front or machine blames no worker."""
        idle_ticks, used_before = 0, None
        while True:
            await asyncio.sleep(framing.HEARTBEAT_SECONDS)
            self._missed_heartbeats += 1
            used = ticks_used_by(pid) if self._missed_heartbeats > 1 else None
            # Users' native code may well hold the interpreter's lock while it waits for a device.
            is_idle = used is not None and used == used_before
            idle_ticks = (
                idle_ticks + 1 if is_idle and (not self._launch.is_user_code or is_stopped(pid)) else 0
            )
            used_before = used
            if idle_ticks * framing.HEARTBEAT_SECONDS >= _FROZEN_SECONDS:
                self.kill("froze")
            elif (self._missed_heartbeats - 2) * framing.HEARTBEAT_SECONDS > self._limits.hang_timeout:
                self._kill_as_hung("did not respond")

    def _kill_as_hung(self, symptom: str) -> None:
        self.has_hung = True
        self.kill(f"{symptom} for {self._limits.hang_timeout:g} s ({self._limits.hang_setting})")

    def kill(self, reason: str) -> None:
        if self._process:
            self._killed_because = self._killed_because or reason
            kill_group(self._process.pid)

    async def stop(self) -> None:
        self.kill("was stopped")
        for channel in self._channels:
            channel.transport.abort()
        try:
            if self._process:
                await self._process.wait()
                await asyncio.wait([self._output.closed], timeout=_LAST_WORDS_SECONDS)
        finally:
            if self._output_pipe:
                self._output_pipe.close()


def _environment(launch: Launch) -> dict[str, str]:
    defaults = {"PYTHONUNBUFFERED": "1"} | ({} if launch.is_user_code else _FOR_BUNDLES)
    variables: dict[str, str | None] = {**defaults, **os.environ, **launch.environment}
    if launch.packages:
        for name, folder in (("PYTHONPATH", launch.packages), ("PATH", f"{launch.packages}/bin")):
            variables[name] = os.pathsep.join(filter(None, (folder, variables.get(name))))
    return {name: value for name, value in variables.items() if value is not None}
