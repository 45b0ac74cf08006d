"""The front's end of a worker, wherever its process runs."""

import asyncio
import functools
import math
import socket
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple, Protocol

import msgspec

from haizen.core.drift import Drift
from haizen.core.errors import SetupError
from haizen.core.messages import Result
from haizen.core.predictor import Description, Launch
from haizen.core.settings import Limits
from haizen.runtime import framing
from haizen.server.scheduler.channels import Channel, OnLine, Output
from haizen.server.scheduler.queue import QueuedRequest
from haizen.server.scheduler.replica import Receiver

# A worker that neither reports nor uses the CPU for this long is stopped or deadlocked.
_FROZEN_SECONDS = 3.0


class Spawned(NamedTuple):
    launch: Launch
    limits: Limits
    sockets: Sequence[socket.socket]  # There are `launch.sockets` of them.


class Process(Protocol):
    """A worker's process. It is spawned once."""

    pid: int | None  # It is None if the process runs on another machine.

    async def spawn(self, output: Output) -> Spawned:
        """Whatever the process prints goes to `output`."""
        ...

    async def exited(self) -> str:
        """Waits for the exit and describes it, as in "was ended by SIGKILL".

        Several tasks may wait at once, and any of them may be cancelled.
        """
        ...

    def ticks_used(self) -> int | None: ...

    def is_stopped(self) -> bool: ...

    def kill(self) -> None: ...

    async def close(self) -> None:
        """Frees the process's resources. It is called after `kill`, even if the process was never spawned."""
        ...


class Worker:
    def __init__(self, process: Process, on_line: OnLine, on_report: Callable[[Any], None]) -> None:
        self._process, self._output, self._on_report = process, Output(on_line), on_report
        # There is one channel for each lane, and then the control channel.
        self._channels: list[Channel] = []
        self._lanes: list[Channel] = []  # The channels of the lanes that the predictor uses.
        self._idle: list[int] = []
        self._running: dict[
            int, tuple[int, Sequence[QueuedRequest]]
        ] = {}  # For each busy lane, this holds its batch's number and requests.
        self._borrowers: set[int] = set()  # The busy lanes that want help.
        # For each lane that is lent and not recalled, this holds its loan's number and whom it helps.
        self._loans: dict[int, tuple[int, int]] = {}
        self._lanes_away = 0
        self._missed_heartbeats = 0
        self._killed_because = ""
        self.description: Description
        self.free_lanes = self.batches_given = 0
        self.drift: Drift = {}
        self.hung: set[QueuedRequest] = set()
        self.has_a_free_express_lane = False

    @property
    def pid(self) -> int | None:
        return self._process.pid

    @property
    def wants_help(self) -> bool:
        return bool(self._borrowers)

    @property
    def lent_lanes(self) -> int:
        return len(self._loans)

    @property
    def has_lanes_away(self) -> bool:
        return self._lanes_away > 0

    async def start(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._loaded: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._launch, self._limits, sockets = await self._process.spawn(self._output)
        await self._listen(sockets)
        launch = self._launch
        autotune, mark = msgspec.structs.asdict(launch.autotune), self._output.mark
        self._channels[-1].send((launch.predictor, launch.arguments, autotune, launch.is_user_code, mark))
        kind, content = await self._outcome_of_loading()
        if kind == framing.FAILED:
            raise SetupError(content)
        self.description = msgspec.json.decode(content, type=Description)
        self._idle = list(range(self._launch.lanes))[: self.description.lanes][::-1]
        self.free_lanes = len(self._idle)
        self.has_a_free_express_lane = launch.has_an_express_lane
        self._lanes = [*self._channels[: self.free_lanes], *self._channels[launch.lanes : -1]]
        for unused in self._channels[self.free_lanes : launch.lanes]:
            unused.transport.abort()

    async def _listen(self, sockets: Sequence[socket.socket]) -> None:
        loop = asyncio.get_running_loop()
        handlers: list[Callable[[Any], None]] = [
            functools.partial(self._on_lane, lane) for lane in range(len(sockets) - 1)
        ]
        for handler, each in zip((*handlers, self._on_control), sockets, strict=True):
            connect = loop.create_unix_connection if each.family == socket.AF_UNIX else loop.create_connection
            _, channel = await connect(functools.partial(Channel, handler), sock=each)
            self._channels.append(channel)

    async def _outcome_of_loading(self) -> Any:
        exited: asyncio.Future[Any] = asyncio.ensure_future(self._process.exited())
        limit = self._limits.load_timeout
        try:
            await asyncio.wait(
                [self._loaded, exited],
                timeout=limit if limit < math.inf else None,
                return_when=asyncio.FIRST_COMPLETED,
            )
            # A worker that exited may have left its error message in the socket.
            await asyncio.wait([self._loaded], timeout=0.1)
            if self._loaded.done():
                return self._loaded.result()
            if not exited.done():
                raise SetupError(f"its worker did not load within {limit:g} s")
            raise SetupError(f"its worker {self._killed_because or exited.result()} while loading")
        finally:
            exited.cancel()

    def run(self, queued_requests: Sequence[QueuedRequest], alone: bool) -> None:
        self.free_lanes -= 1
        self._send(self._idle.pop(), queued_requests, alone)

    def run_express(self, queued_requests: Sequence[QueuedRequest]) -> None:
        self.has_a_free_express_lane = False
        self._send(self._launch.lanes, queued_requests, alone=False)

    def _send(self, lane: int, queued_requests: Sequence[QueuedRequest], alone: bool) -> None:
        self.batches_given += 1
        self._running[lane] = self.batches_given, queued_requests
        recall, is_traced, requests, bodies = self._recall, False, [], []
        for queued in queued_requests:
            body, headers, query, codec, compare_with = queued.request
            requests.append((len(body), headers, query, codec, compare_with))
            bodies.append(body)
            queued.recall = recall
            if queued.hop:
                is_traced = True
        batch: tuple[Any, ...] = self.batches_given, alone, requests
        if is_traced:
            batch += ([queued.hop and queued.hop.note() for queued in queued_requests],)
        self._channels[lane].send(batch, bodies)

    def lend_a_lane(self) -> None:
        helped = [borrower for _, borrower in self._loans.values()]
        lane, borrower = self._idle.pop(), min(self._borrowers, key=helped.count)
        self.free_lanes -= 1
        self._lanes_away += 1
        self.batches_given += 1
        self._loans[lane] = self.batches_given, borrower
        self._channels[lane].send([self.batches_given, borrower, self._running[borrower][0]])

    def recall_a_lane(self) -> None:
        lane, (loan, _) = self._loans.popitem()
        self._channels[-1].send((lane, loan, 0))

    def running(self) -> list[Sequence[QueuedRequest]]:
        return [queued_requests for _, queued_requests in self._running.values()]

    def _recall(self, queued: QueuedRequest) -> None:
        for lane, (batch, queued_requests) in self._running.items():
            if queued in queued_requests:
                self._channels[-1].send((lane, batch, queued_requests.index(queued)))

    def _on_lane(self, lane: int, message: Any) -> None:
        if type(message) is tuple:
            position, piece = message
            queued = self._running[lane][1][position]
            self._receiver.on_piece(queued, Result(*piece), self._channels[lane].hold)
            return
        if type(message) is dict:
            for position, queued in enumerate(self._running[lane][1]):
                if queued.hop and not queued.is_over:
                    queued.hop.on_findings(message, position, self.description.build)
            return
        if type(message) is str:
            self._on_news(lane, message)
            return
        _, queued_requests = self._running.pop(lane)
        self._borrowers.discard(lane)
        if lane == self._launch.lanes:
            self.has_a_free_express_lane = True
        else:
            self._idle.append(lane)
            self.free_lanes += 1
        self._receiver.on_results(self, queued_requests, [result and Result(*result) for result in message])

    def _on_news(self, lane: int, news: str) -> None:
        if news == framing.LONG:
            self._receiver.on_long(self._running[lane][1])
        elif news == framing.WANTS_HELP:
            self._borrowers.add(lane)
            self._receiver.on_help_wanted(self)
        else:
            self._loans.pop(lane, None)
            self._idle.append(lane)
            self.free_lanes += 1
            self._lanes_away -= 1
            self._receiver.on_lane_back()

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
            if hung := [batch for batch, seconds in stalled.items() if seconds > self._limits.hang_timeout]:
                self._kill_as_hung("made no progress", hung)

    async def ended(self) -> str:
        watchdog = asyncio.create_task(self._watch())
        try:
            cause = await self._process.exited()
        finally:
            watchdog.cancel()
        return self._killed_because or cause

    async def _watch(self) -> None:
        """Kills a worker that is frozen, hung or cut off.

        This loop counts its own ticks and not the clock, so that a pause of the front or the machine is not
        blamed on the worker.
        """
        idle_ticks, used_before, had_lost_a_lane, last_suspect = 0, None, False, 0
        while True:
            await asyncio.sleep(framing.HEARTBEAT_SECONDS)
            self._missed_heartbeats += 1
            # A batch that is given to an already silent worker did not cause the hang.
            if self._missed_heartbeats <= 2:
                last_suspect = self.batches_given
            used = self._process.ticks_used() if self._missed_heartbeats > 1 else None
            # Users' native code may well hold the interpreter's lock while it waits for a device.
            is_idle = used is not None and used == used_before
            idle_ticks = (
                idle_ticks + 1
                if is_idle and (not self._launch.is_user_code or self._process.is_stopped())
                else 0
            )
            used_before = used
            # A lane's socket closed but the process lives on, as when a firewall resets a connection.
            if had_lost_a_lane:
                self.kill("lost a connection")
            had_lost_a_lane = any(lane.closed.is_set() for lane in self._lanes)
            if idle_ticks * framing.HEARTBEAT_SECONDS >= _FROZEN_SECONDS:
                self.kill("froze")
            elif (self._missed_heartbeats - 2) * framing.HEARTBEAT_SECONDS > self._limits.hang_timeout:
                self._kill_as_hung("did not respond", range(last_suspect + 1))

    def _kill_as_hung(self, symptom: str, batches: Container[int]) -> None:
        self.hung.update(
            queued
            for batch, queued_requests in self._running.values()
            if batch in batches
            for queued in queued_requests
        )
        limits = self._limits
        self.kill(f"{symptom} for {limits.hang_timeout:g} s ({limits.hang_setting or '--hang-timeout'})")

    def kill(self, reason: str) -> None:
        self._killed_because = self._killed_because or reason
        self._process.kill()

    async def stop(self) -> None:
        self.kill("was stopped")
        for channel in self._channels:
            channel.transport.abort()
        await self._process.close()
