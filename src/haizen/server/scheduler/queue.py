"""Queued requests, and the bounded queue in which they wait."""

import asyncio
import itertools
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from haizen.core.errors import HaizenError, Overloaded
from haizen.core.messages import Request, Result
from haizen.core.settings import MB, Limits
from haizen.server.scheduler.stream import Stream
from haizen.server.telemetry.request_trace import Hop

_MAX_BATCH_BYTES = 16 * MB


@dataclass(slots=True, eq=False)
class QueuedRequest:
    """A request on its way through a deployment. `result` gets exactly one Result or HaizenError."""

    request: Request
    result: "asyncio.Future[Result]"
    queued_at: float
    waited: float = 0.0  # The seconds that the request spent in the queue.
    # This cancels the request's deadline. It must be called only once.
    lift_deadline: Callable[["QueuedRequest"], object] | None = None
    # While a worker has the request, this tells that worker to drop it.
    recall: Callable[["QueuedRequest"], None] | None = None
    # A suspect request was in a worker that died, so it is retried with a worker to itself.
    is_suspect: bool = False
    is_long: bool = False  # A worker handed the request back as long, so it shares no batch with short ones.
    is_background: bool = False  # A background request uses only the capacity that clients leave idle.
    # Once `result` holds a streamed reply's first piece, this takes the other pieces and the outcome.
    stream: Stream | None = None
    hop: Hop | None = None  # This is set if the request is logged, traced or captured.
    timeout: float = math.inf

    @property
    def is_over(self) -> bool:
        return self.stream.has_ended if self.stream else self.result.done()

    def finish(self, result: Result) -> None:
        if lift := self.lift_deadline:
            self.lift_deadline = None
            lift(self)
        if self.stream:
            if result.body and not result.has_failed:
                self.stream.put(result.body)
            self.stream.end(result if result.has_failed else None)
        elif not self.result.done():
            self.result.set_result(result)
        if self.hop and not result.rest:
            self.hop.end(result, self.waited)

    def fail(self, error: HaizenError) -> None:
        if lift := self.lift_deadline:
            self.lift_deadline = None
            lift(self)
        if self.stream:
            self.stream.end(error)
        elif not self.result.done():
            self.result.set_exception(error)
        if self.hop:
            self.hop.end(error, self.waited)


class RequestQueue:
    def __init__(self, name: str, limits: Limits) -> None:
        self._name, self._limits = name, limits
        self._queued_requests: deque[QueuedRequest] = deque()
        self.bytes = 0

    def __len__(self) -> int:
        return len(self._queued_requests)

    @property
    def first(self) -> QueuedRequest:
        return self._queued_requests[0]

    def check_room(self, size: int, extra_room: Callable[[], int]) -> None:
        excess = len(self._queued_requests) - self._limits.queue_requests
        if excess >= 0 and excess >= extra_room():
            raise Overloaded(
                f"{self._name} already has {len(self._queued_requests)} requests waiting; try again soon"
            )
        if self._queued_requests and self.bytes + size > self._limits.queue_bytes:
            raise Overloaded(f"{self._name} already has {self.bytes // MB} MB waiting; try again soon")

    def add(self, queued: QueuedRequest) -> None:
        """A suspect request goes to the head of the queue, because it has already waited once."""
        (self._queued_requests.appendleft if queued.is_suspect else self._queued_requests.append)(queued)
        self.bytes += len(queued.request.body)

    def put_back(self, queued: QueuedRequest) -> None:
        """Returns a request that was taken to its old place in the order of arrival."""
        ahead = itertools.takewhile(
            lambda each: each.is_suspect or each.queued_at <= queued.queued_at, self._queued_requests
        )
        self._queued_requests.insert(sum(1 for _ in ahead), queued)
        self.bytes += len(queued.request.body)

    def remove(self, queued: QueuedRequest) -> None:
        self._queued_requests.remove(queued)
        self.bytes -= len(queued.request.body)

    def take(
        self, count: int, whatever_their_bytes: bool, batch_bytes: int | None = None
    ) -> list[QueuedRequest]:
        """Takes up to `count` requests from the head of the queue, and fewer if their bodies are large.

        Only a batch of one request may be larger than `batch_bytes`.
        """
        taken: list[QueuedRequest] = []
        size, now = 0, time.monotonic()
        while (
            self._queued_requests and len(taken) < count and (size < _MAX_BATCH_BYTES or whatever_their_bytes)
        ):
            if taken and self._queued_requests[0].is_long is not taken[0].is_long:
                break
            if batch_bytes and taken and size + len(self._queued_requests[0].request.body) > batch_bytes:
                break
            taken.append(queued := self._queued_requests.popleft())
            queued.waited = now - queued.queued_at
            size += len(queued.request.body)
        self.bytes -= size
        return taken

    def take_short(self, count: int) -> list[QueuedRequest]:
        """Takes up to `count` of the earliest requests that are not known to be long."""
        taken = list(
            itertools.islice((queued for queued in self._queued_requests if not queued.is_long), count)
        )
        for queued in taken:
            self.remove(queued)
            queued.waited = time.monotonic() - queued.queued_at
        return taken

    def waiting(self) -> list[QueuedRequest]:
        return list(self._queued_requests)
